"""Quantization without training."""

from __future__ import annotations

from hwqat import recipe
from hwqat.recipe import SELF, EvalData, Job, MakingConfig, Quantization, Recipe, Sources, TrainData


class QuantizeData(EvalData):
    eval: Sources = "auto"
    """Data to measure on. auto: rows held out of data.train, if calibration reads that, or else `self`."""
    train: Sources = SELF
    """Data to calibrate on, given like data.eval."""


class QuantizeConfig(MakingConfig):
    data: QuantizeData = QuantizeData()
    """With quant.init=rtn and data.eval=null, the float model never has to fit on the device."""
    quant: Quantization = Quantization.model_construct(scheme="w4a8")  # a check needs torch


def prepare(config: QuantizeConfig, run: recipe.RunContext) -> Job:
    return recipe.quantizing_job(
        config, run, run.open_model(config), config.quant, TrainData(**dict(config.data))
    )


RECIPE = Recipe(
    summary="Quantize a model without training, a block at a time.",
    config=QuantizeConfig,
    prepare=prepare,
    example=lambda assets: (
        assets.measuring() | {"quant.scheme": "w8a8", "data.train": assets.text, "report_samples": 0}
    ),
)
