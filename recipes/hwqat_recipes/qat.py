"""Quantization-aware training of every weight."""

from __future__ import annotations

from typing import Literal

from hwqat import recipe
from hwqat.recipe import SELF, Job, Lora, Recipe, TrainData, TrainedQuantization, TrainingConfig

# By bit width: the wider the steps between codes, the further a weight has to move to change its own.
DISTILL_RATES = {1: 4e-4, 2: 2.5e-4, 3: 8e-5, 4: 3e-5, 5: 2e-5, 6: 1.5e-5, 8: 1e-5}
# Most of fp8's codes lie as far apart as 4-bit ones, and w8a16 leaves next to nothing to mend.
SCHEME_RATES = {"fp8": 3e-5, "fp8-block": 3e-5, "w8a16": 1.5e-6}
RTN_FACTOR = 3  # plain rounding leaves more to mend
LORA_FACTOR = 5
DISTILL_STEPS = 8  # from 4 bits up, calibration leaves little that the model's own text can teach


class QatConfig(TrainingConfig):
    objective: Literal["auto", "labels", "distill"] = "auto"
    """labels learns the data, distill stays like the float model. auto: distill on `self`, else labels."""
    data: TrainData = TrainData(train=SELF)
    quant: TrainedQuantization = TrainedQuantization.model_construct(scheme="w4a8")  # a check needs torch


def prepare(config: QatConfig, run: recipe.RunContext, lora: Lora | None = None) -> Job:
    quant, source = config.quant, run.open_model(config)
    scheme = quant.main_scheme()
    rate = SCHEME_RATES.get(scheme.name, DISTILL_RATES[scheme.weight_bits])
    rate *= LORA_FACTOR if lora else 1
    if quant.init == "rtn" or quant.start_step:
        rate *= RTN_FACTOR
    has_data = config.data.train not in (SELF, [SELF])
    if config.objective == "labels" or (config.objective == "auto" and has_data):
        return recipe.training_job(
            config, run, source, recipe.Labels(), default_lr=3e-4 if lora else 2e-5, lora=lora
        )
    return recipe.training_job(
        config,
        run,
        source,
        recipe.Distill(source),
        default_lr=rate,
        default_steps=DISTILL_STEPS,
        lora=lora,
        dropout=False,
    )


RECIPE = Recipe(
    summary="Make a 4-bit model by quantization-aware training. Needs no data.",
    config=QatConfig,
    prepare=prepare,
    example=lambda assets: assets.training(assets.text) | {"objective": "distill"},
)
