"""Fine-tuning through LoRA, DoRA or QLoRA adapters."""

from hwqat.recipe import Job, Labels, Lora, Recipe, RunContext, TrainingConfig, training_job


class LoraConfig(TrainingConfig):
    lora: Lora = Lora()


def prepare(config: LoraConfig, run: RunContext) -> Job:
    return training_job(config, run, run.open_model(config), Labels(), default_lr=3e-4, lora=config.lora)


RECIPE = Recipe(
    summary="Fine-tune LoRA adapters, also as DoRA or over a 4-bit base (QLoRA).",
    config=LoraConfig,
    prepare=prepare,
    example=lambda assets: assets.training(assets.chat),
)
