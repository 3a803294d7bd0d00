"""Around the making of a model: measuring where it starts, then saving it and measuring what was saved."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from safetensors.torch import load_file, save_file

from hwqat.calibration.model import is_calibrated
from hwqat.config.schema import EvalData, MakingConfig, Quantization, RunConfig
from hwqat.data.samples import Corpus, Sample
from hwqat.data.splits import Splits
from hwqat.data.tokenizing import Tokenizing
from hwqat.distributed import collectives
from hwqat.errors import RunError, UserError
from hwqat.evaluation.continuations import continuations, prompts
from hwqat.evaluation.perplexity import Yardstick
from hwqat.kernels.device import Plan
from hwqat.kernels.model_trials import model_kernels
from hwqat.models.prediction import LanguageModel, Shaping
from hwqat.models.source import ModelSource
from hwqat.output.folder import Output
from hwqat.output.report import Continuation, Quality, Results, Score
from hwqat.pipeline.model_setup import Blueprint, quantizing
from hwqat.targets.saving import Saved, save_adapter, save_model, verify_model
from hwqat.terminal import say
from hwqat.train.fsdp import Sharding
from hwqat.train.stored_layers import load_sharded

NO_GAP = 1e-7  # a KL that fp32 cannot tell from zero


def open_model(config: RunConfig, plan: Plan, adapter: str | None = None) -> ModelSource:
    source = ModelSource(config.model, config.trust_remote_code, adapter)
    plan.decisions["model"] = str(source)
    model_kernels(plan)
    return source


def open_data(config: EvalData, source: ModelSource, plan: Plan, pairs: bool = False) -> Splits:
    return Splits(
        config, Tokenizing(config, source.tokenizer, source.vocabulary, source.context, plan, pairs), plan
    )


class Delivery:
    def __init__(
        self,
        config: MakingConfig,
        source: ModelSource,
        data: Splits | None,
        quant: Quantization | None,
        plan: Plan,
        sharding: Sharding | None = None,
    ) -> None:
        """Without `data`, nothing is measured. Ranks all measure the same rows, and so keep in step."""
        self._sharding = sharding
        self._config = config
        self._source = source
        self._data = data
        self._plan = plan
        self._native = quant is None or quant.kernels == "auto"
        # In the stored dtype the weights stay mapped from their file, and saving rounds one at a time.
        self._rounded = Blueprint(source, source.dtype, [quantizing(quant, source, plan)]) if quant else None
        if self._rounded:
            self._rounded.rehearse()
        self._yardstick: Yardstick | None = None
        self._float: Score | None = None
        self._ptq: Score | None = None
        self._written = Corpus()
        self._before: list[str] = []
        if source.scheme:
            plan.note(f"{source.name} is already quantized; its weights are expanded to float first.")

    def measure_float(self) -> None:
        """The float model also writes any `self` data, while it is loaded."""
        if self._data is None:
            return
        source, plan = self._source, self._plan
        model = Blueprint(source, source.frozen_dtype(plan)).build(plan, self._sharding)
        self._written = self._data.write_self(model.module.eval(), self._config.seed)
        say("Measuring the float model")
        self._yardstick = Yardstick(self._data.held_out)
        self._float = self._yardstick.measure_float(model, source.parameters * source.dtype.itemsize)
        self._before = self._continue(model.module, self._config.report_samples)

    def measure_rounded(self, output: Output) -> None:
        """The baseline takes the result's whole way, which shows before training that the format holds it."""
        say("Measuring round-to-nearest")
        assert self._rounded is not None
        model = self._rounded.transform(self._source.load_float(self._rounded.dtype))
        with output.scratch("rounded") as folder:
            saved = save_model(model, self._source, folder)
            try:
                self._ptq = self._read_back(model, saved, folder)[0]
            except (RunError, UserError, AttributeError) as error:
                raise UserError(
                    f"The saved format cannot hold {self._source.name} quantized: {error}\n"
                    "If a layer is named, quant.skip leaves it in float."
                ) from error

    def store_baseline(self, folder: Path) -> dict[str, Any]:
        """Write the `self` data and the float model's predictions. Returns the rest that `recall` needs."""
        assert self._yardstick is not None
        assert self._float is not None
        tensors, shaping = self._yardstick.remembered()

        def write() -> None:
            save_file(tensors, folder / "float.safetensors")
            with (folder / "self.jsonl").open("w") as file:
                for sample in self._written:
                    print(json.dumps({"input_ids": sample.table[0].tolist()}), file=file)

        collectives.on_lead(write)
        ptq = self._ptq and self._ptq.model_dump()
        return {
            "float": self._float.model_dump(),
            "ptq": ptq,
            "shaping": asdict(shaping),
            "before": self._before,
        }

    def recall_baseline(self, folder: Path, record: dict[str, Any]) -> None:
        """In place of `measure_float` and `measure_rounded`."""
        assert self._data is not None
        with (folder / "self.jsonl").open() as file:
            self._data.add_self(Sample.of(json.loads(line)["input_ids"]) for line in file)
        self._yardstick = Yardstick(self._data.held_out)
        tensors = load_file(folder / "float.safetensors")
        self._yardstick.recall(tensors, Shaping(**record["shaping"]), self._plan.matmul)
        self._before = record.get("before", [])
        self._float, self._ptq = Score(**record["float"]), record["ptq"] and Score(**record["ptq"])

    def deliver(self, model: Any, output: Output, claim_recovery: bool = False) -> Results:
        say("Saving the model and loading it back")
        has_adapter = hasattr(model, "peft_config") and not is_calibrated(model)
        for name in ("adapter", "model") if has_adapter else ("model",):
            with output.publishing(output / name) as folder:
                if name == "adapter":
                    save_adapter(model, self._source, folder)
                else:
                    saved = save_model(model, self._source, folder)
        result, after = self._read_back(model, saved, output / "model", len(self._before))
        return Results(
            model=str(output / "model"),
            layers=saved.layers,
            samples=self._samples(after) if after else None,
            quantized_share=saved.quantized_share,
            quality=result and self._quality(result, claim_recovery),
        )

    def _read_back(
        self, model: Any, saved: Saved, folder: Path, samples: int = 0
    ) -> tuple[Score | None, list[str]]:
        stored = ModelSource(str(folder), self._config.trust_remote_code)
        verify_model(model, self._source, stored)
        if self._yardstick is None:
            return None, []
        if self._sharding:
            loaded = load_sharded(stored, self._plan, self._sharding, self._native)
        else:
            loaded = stored.load_for_inference(self._plan, self._native)
        return self._yardstick.measure(LanguageModel(loaded, self._plan), saved.bytes), self._continue(
            loaded, samples
        )

    def _continue(self, model: Any, count: int) -> list[str]:
        assert self._data is not None
        source = self._source
        return continuations(
            model, source.tokenizer, prompts(self._data.held_out, count), source.context, self._plan
        )

    def _samples(self, after: list[str]) -> list[Continuation]:
        assert self._data is not None
        given = map(self._source.tokenizer.decode, prompts(self._data.held_out, len(after)))
        rows = zip(given, self._before, after, strict=True)
        return [Continuation(prompt=prompt, before=before, after=after) for prompt, before, after in rows]

    def _quality(self, result: Score, claim_recovery: bool) -> Quality:
        assert self._data is not None
        assert self._yardstick is not None
        ptq = self._ptq or (result if self._rounded else None)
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
