"""Plain fine-tuning of every weight."""

from __future__ import annotations

from hwqat import recipe
from hwqat.recipe import Job, Recipe, TrainingConfig


def prepare(config: TrainingConfig, run: recipe.RunContext) -> Job:
    return recipe.training_job(config, run, run.open_model(config), recipe.Labels(), default_lr=2e-5)


RECIPE = Recipe(
    summary="Fine-tune every weight.",
    config=TrainingConfig,
    prepare=prepare,
    example=lambda assets: assets.training(assets.chat),
)
