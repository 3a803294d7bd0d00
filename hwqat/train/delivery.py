"""Around the making of a model: measuring where it starts, then saving it and measuring what was saved."""

from pathlib import Path
from typing import Any, Literal

from hwqat.backend.plan import Plan
from hwqat.config.schema import EvalData, Quantization, RunConfig
from hwqat.data.splits import Splits
from hwqat.data.tokenizing import Tokenizing
from hwqat.errors import RunError, UserError
from hwqat.formats.output import Output
from hwqat.formats.report import Quality, Results, Score
from hwqat.formats.saving import Saved, save_adapter, save_model, verify_model
from hwqat.formats.source import ModelSource
from hwqat.terminal import say
from hwqat.train.blueprint import Blueprint, quantizing
from hwqat.train.prediction import LanguageModel
from hwqat.train.quality import Yardstick

NO_GAP = 1e-7  # a KL that fp32 cannot tell from zero


def open_model(config: RunConfig, plan: Plan, adapter: str | None = None) -> ModelSource:
    source = ModelSource(config.model, config.trust_remote_code, adapter)
    plan.decisions["model"] = str(source)
    return source


def open_data(config: EvalData, source: ModelSource, plan: Plan, pairs: bool = False) -> Splits:
    return Splits(
        config, Tokenizing(config, source.tokenizer, source.vocabulary, source.context, plan, pairs), plan
    )


class Delivery:
    def __init__(
        self,
        config: RunConfig,
        source: ModelSource,
        data: Splits | None,
        quant: Quantization | None,
        plan: Plan,
    ) -> None:
        """Without `data`, nothing is measured."""
        self._config = config
        self._source = source
        self._data = data
        self._plan = plan
        self._native = quant is None or quant.kernels == "auto"
        # In the stored dtype the weights stay mapped from their file, and saving rounds one at a time.
        self.rounded = Blueprint(source, source.dtype, [quantizing(quant, source, plan)]) if quant else None
        if self.rounded:
            self.rounded.rehearse()
        self._yardstick: Yardstick | None = None
        self._float: Score | None = None
        self._ptq: Score | None = None
        if source.scheme:
            plan.note(f"{source.name} is already quantized; its weights are expanded to float first.")

    def measure_float(self) -> None:
        """The float model also writes any `self` data, while it is loaded."""
        if self._data is None:
            return
        source, plan = self._source, self._plan
        model = Blueprint(source, source.frozen_dtype(plan)).build(plan)
        self._data.write_self(model.module.eval(), self._config.seed)
        say("Measuring the float model")
        self._yardstick = Yardstick(self._data.held_out)
        self._float = self._yardstick.measure_float(model, source.parameters * source.dtype.itemsize)

    def round_to_nearest(self) -> Any:
        """The starting model on the host, with QAT layers from which `save_model` takes the codes."""
        assert self.rounded is not None
        return self.rounded.transform(self._source.load_float(self.rounded.dtype))

    def measure_rounded(self, output: Output) -> None:
        """The baseline takes the result's whole way, which shows before training that the format holds it."""
        say("Measuring round-to-nearest")
        model = self.round_to_nearest()
        with output.scratch("rounded") as folder:
            saved = save_model(model, self._source, folder)
            try:
                self._ptq = self._read_back(model, saved, folder)
            except (RunError, UserError, AttributeError) as error:
                raise UserError(
                    f"The saved format cannot hold {self._source.name} quantized: {error}\n"
                    "If a layer is named, quant.skip leaves it in float."
                ) from error

    def deliver(self, model: Any, output: Output, claim_recovery: bool = False) -> Results:
        say("Saving the model and loading it back")
        for name in ("adapter", "model") if hasattr(model, "peft_config") else ("model",):
            with output.scratch(name) as folder:
                if name == "adapter":
                    save_adapter(model, self._source, folder)
                else:
                    saved = save_model(model, self._source, folder)
                folder.rename(output / name)
        result = self._read_back(model, saved, output / "model")
        return Results(
            model=str(output / "model"),
            layers=saved.layers,
            quantized_share=saved.quantized_share,
            quality=result and self._quality(result, claim_recovery),
        )

    def _read_back(self, model: Any, saved: Saved, folder: Path) -> Score | None:
        stored = ModelSource(str(folder), self._config.trust_remote_code)
        verify_model(model, self._source, stored)
        if self._yardstick is None:
            return None
        loaded = LanguageModel(stored.load_for_inference(self._plan, self._native), self._plan)
        return self._yardstick.measure(loaded, saved.bytes)

    def _quality(self, result: Score, claim_recovery: bool) -> Quality:
        assert self._data is not None
        assert self._yardstick is not None
        ptq = self._ptq or (result if self.rounded else None)
        recovered: float | Literal["undefined"] | None = None
        if claim_recovery and ptq and ptq.kl is not None and result.kl is not None:
            recovered = 1 - result.kl / ptq.kl if ptq.kl > NO_GAP else "undefined"
        return Quality(
            data=self._data.description,
            tokens=self._yardstick.tokens,
            float=self._float,
            ptq=ptq,
            result=result,
            recovered=recovered,
        )
