"""What a recipe is given to plan its run with."""

from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from hwqat.config.schema import EvalData, MakingConfig, RunConfig
from hwqat.data.outputs import writing_to
from hwqat.data.splits import Splits, read_splits
from hwqat.data.tokenizing import Tokenizing
from hwqat.evaluation.exact_match import Grader, with_exact_match
from hwqat.evaluation.perplexity import score, scored_tokens
from hwqat.inference.model import inference_model
from hwqat.kernels.device import DeviceContext
from hwqat.layers.packed import weight_bytes
from hwqat.models.prediction import LanguageModel
from hwqat.output.folder import Output
from hwqat.output.report import Quality
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import read_weights


@dataclass(frozen=True)
class RunContext:
    recipe: str
    context: DeviceContext
    log: PlanLog
    given_keys: frozenset[str] = frozenset()
    """Those of the config that the user set."""
    is_dry: bool = False
    output: Output | None = None
    _sources: WeakKeyDictionary[LanguageModel, ModelSource] = field(default_factory=WeakKeyDictionary)

    def open_model(self, config: RunConfig, adapter: str | None = None) -> ModelSource:
        """Return the model that the config names. No weight is read yet."""
        source = ModelSource(
            config.model, config.trust_remote_code, adapter, base=config.base, revision=config.revision
        )
        source.check_folder()
        if getattr(config, "target", None) == "llama.cpp":
            structure = source.structure
            along_inputs = structure.along_inputs if source.assignment else bool(structure.conv1d_layers)
            source.structure = replace(structure, along_inputs=along_inputs, for_llama_cpp=True)
        if getattr(config.quant, "budget_key", None) and not (self.is_dry or source.location.is_folder):
            source.folders  # noqa: B018  # any further heads count, and only the files show them
        self.log.decide("model", str(source))
        if isinstance(config, MakingConfig):
            licence = source.origin.license_name or source.origin.license
            self.log.decide(
                "licence", licence or "unknown, since no metadata in the model's README.md names one"
            )
        for line in source.notes() + (source.result_notes() if isinstance(config, MakingConfig) else []):
            self.log.note(line)
        self.context.model_kernels  # noqa: B018  # checked now, so that the plan tells the outcome
        return source

    def open_data(self, config: EvalData, source: ModelSource, pairs: bool = False) -> Splits:
        """Read and tokenize the data for that model. `pairs`: the rows are preference pairs."""
        limits = source.vocabulary, source.context_length
        tokenizing = Tokenizing(config, source.tokenizer, *limits, self.log, pairs, lambda: source.processor)
        with writing_to(self.output.folder if self.output else None):
            return read_splits(config, tokenizing, self.log)

    def load_model(self, source: ModelSource) -> LanguageModel:
        """Load a model on the device, for inference. Quantized layers stay packed."""
        model = inference_model(source, read_weights(source), self.context)
        self._sources[model] = source
        return model

    def measure(self, model: LanguageModel, data: Splits) -> Quality:
        """Return a model's perplexity on the held-out data, and the size that it is stored in.

        One that `load_model` gave also gets its exact match, if the rows have answers.
        """
        source = self._sources.get(model)
        result = score(model, data.held_out, (source and source.stored_bytes()) or weight_bytes(model.module))
        right = Grader(source, data.questions).right(model) if source else []
        return Quality(
            data=data.description,
            tokens=scored_tokens(data.held_out),
            answers=len(right) or None,
            result=with_exact_match(result, right),
        )
