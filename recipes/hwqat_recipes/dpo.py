"""Direct preference optimization."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from hwqat import recipe
from hwqat.recipe import Job, Lora, Recipe, TrainedQuantization, TrainingConfig


class DpoConfig(TrainingConfig):
    beta: Annotated[float, Field(gt=0)] = 0.1
    """How strongly the model is held to where it started."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of the preferences that are taken to be wrong."""
    lora: Lora | None = Lora()
    """null trains every weight, against a frozen copy of the model."""
    quant: TrainedQuantization = TrainedQuantization()


def prepare(config: DpoConfig, run: recipe.RunContext) -> Job:
    objective = recipe.Preference(config.beta, config.label_smoothing, needs_reference=config.lora is None)
    source, rate = run.open_model(config), 1e-4 if config.lora else 2e-6
    return recipe.training_job(
        config, run, source, objective, default_lr=rate, lora=config.lora, dropout=False
    )


RECIPE = Recipe(
    summary="Learn from pairs of chosen and rejected responses, with LoRA or in full.",
    config=DpoConfig,
    prepare=prepare,
    example=lambda assets: assets.training(assets.preferences),
)
