"""Quantization without training."""

from hwqat.calibration.model import calibrate, initializing, wanted_rows
from hwqat.config.schema import SELF, EvalData, MakingConfig, Quantization, Sources, TrainData
from hwqat.errors import UserError
from hwqat.kernels.device import Plan
from hwqat.output.folder import Output
from hwqat.output.report import Results
from hwqat.pipeline.model_setup import Blueprint, quantizing
from hwqat.pipeline.stages import Delivery, open_data, open_model
from hwqat.recipe import Recipe


class QuantizeData(EvalData):
    train: Sources = SELF
    """Data to calibrate on, given like data.eval."""


class QuantizeConfig(MakingConfig):
    data: QuantizeData = QuantizeData(eval=SELF)
    """With quant.init=rtn and data.eval=null, the float model never has to fit on the device."""
    quant: Quantization = Quantization(scheme="w4a8")


class QuantizeJob:
    def __init__(self, config: QuantizeConfig, plan: Plan) -> None:
        self.config = config
        self._plan = plan
        quant, source = config.quant, open_model(config, plan)
        self._model = Blueprint(
            source, source.dtype, [quantizing(quant, source, plan), *initializing(quant, plan)]
        )
        rows = wanted_rows(self._model.rehearse(), quant, config.data.max_seq_len)
        data = TrainData(**dict(config.data), self_rows=rows or None)
        if rows and not data.train:
            raise UserError("Calibration needs data. Set data.train, or quant.init=rtn.")
        if not rows:
            if data.train not in (None, SELF):
                plan.note("data.train is not read, because rounding to nearest needs no data.")
            data = data.model_copy(update={"train": None})
        self._data = open_data(data, source, plan) if data.train or data.eval else None
        self._delivery = Delivery(config, source, self._data, quant, plan)
        self._calibrates = rows > 0

    def run(self, output: Output) -> Results:
        self._delivery.measure_float()
        source = self._model.source
        model = self._model.transform(source.load_float(source.dtype))
        if self._data and self._calibrates:
            self._delivery.measure_rounded(output)
            calibrate(model, source, self._data.train, self.config.quant, self._plan)
        return self._delivery.deliver(model, output, claim_recovery=self._calibrates)


RECIPE = Recipe(
    summary="Quantize a model without training, a block at a time.",
    config=QuantizeConfig,
    prepare=QuantizeJob,
    example=lambda assets: (
        assets.measuring() | {"quant.scheme": "w8a8", "data.train": assets.text, "report_samples": 0}
    ),
)
