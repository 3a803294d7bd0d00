"""Quantization without training."""

from hwqat.backend.plan import Plan
from hwqat.config.schema import SELF, EvalData, Quantization, RunConfig
from hwqat.formats.output import Output
from hwqat.formats.report import Results
from hwqat.recipe import Recipe
from hwqat.train.delivery import Delivery, open_data, open_model


class QuantizeConfig(RunConfig):
    data: EvalData = EvalData(eval=SELF)
    """Only for measuring. With data.eval=null the float model never has to fit on the device."""
    quant: Quantization = Quantization(scheme="w4a8")


class QuantizeJob:
    def __init__(self, config: QuantizeConfig, plan: Plan) -> None:
        self.config = config
        config.quant.require_scheme()
        source = open_model(config, plan)
        data = open_data(config.data, source, plan) if config.data.eval else None
        self._delivery = Delivery(config, source, data, config.quant, plan)

    def run(self, output: Output) -> Results:
        self._delivery.measure_float()
        return self._delivery.deliver(self._delivery.round_to_nearest(), output)


RECIPE = Recipe(
    summary="Quantize a model without training, a layer at a time.",
    config=QuantizeConfig,
    prepare=QuantizeJob,
    example=lambda assets: assets.measuring() | {"quant.scheme": "w8a8"},
)
