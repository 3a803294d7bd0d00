"""Plain fine-tuning of every weight."""

from hwqat.recipe import Job, Labels, Recipe, RunContext, TrainingConfig, training_job


def prepare(config: TrainingConfig, run: RunContext) -> Job:
    return training_job(config, run, run.open_model(config), Labels(), default_lr=2e-5)


RECIPE = Recipe(
    summary="Fine-tune every weight.",
    config=TrainingConfig,
    prepare=prepare,
    example=lambda assets: assets.training(assets.chat),
)
