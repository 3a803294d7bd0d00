"""Direct preference optimization."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from hwqat.config.schema import Lora, TrainedQuantization, TrainingConfig
from hwqat.kernels.device import Plan
from hwqat.pipeline.model_setup import freeze
from hwqat.pipeline.stages import open_model
from hwqat.pipeline.training import TrainingJob, trained_model
from hwqat.recipe import Recipe
from hwqat.train.objectives import Preference


class DpoConfig(TrainingConfig):
    beta: Annotated[float, Field(gt=0)] = 0.1
    """How strongly the model is held to where it started."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of the preferences that are taken to be wrong."""
    lora: Lora | None = Lora()
    """null trains every weight, against a frozen copy of the model."""
    quant: TrainedQuantization = TrainedQuantization()


def prepare(config: DpoConfig, plan: Plan) -> TrainingJob:
    obstacle = None if config.lora else "lora=null, whose reference is the uncalibrated model"
    model = trained_model(
        config,
        open_model(config, plan),
        plan,
        config.lora,
        config.quant,
        dropout=False,
        calibration_obstacle=obstacle,
    )
    reference = None if config.lora else replace(model, transforms=[*model.transforms, freeze])
    objective = Preference(reference, config.beta, config.label_smoothing)
    return TrainingJob(config, plan, model, objective, default_lr=1e-4 if config.lora else 2e-6)


RECIPE = Recipe(
    summary="Learn from pairs of chosen and rejected responses, with LoRA or in full.",
    config=DpoConfig,
    prepare=prepare,
    example=lambda assets: assets.training(assets.preferences),
)
