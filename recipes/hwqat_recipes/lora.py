"""Fine-tuning through LoRA, DoRA or QLoRA adapters."""

from __future__ import annotations

from hwqat import recipe
from hwqat.recipe import Job, Lora, Recipe, TrainingConfig


class LoraConfig(TrainingConfig):
    lora: Lora = Lora()


def prepare(config: LoraConfig, run: recipe.RunContext) -> Job:
    return recipe.training_job(
        config, run, run.open_model(config), recipe.Labels(), default_lr=3e-4, lora=config.lora
    )


RECIPE = Recipe(
    summary="Fine-tune LoRA adapters, also as DoRA or over a 4-bit base (QLoRA).",
    config=LoraConfig,
    prepare=prepare,
    example=lambda assets: assets.training(assets.chat),
)
