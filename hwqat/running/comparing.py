"""`hwqat compare`: opening anyone's folders and GGUF files of a model, and measuring them on one text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig

from hwqat.config.schema import EvalData, TaskConfig
from hwqat.errors import UserError
from hwqat.evaluation.comparison import Compared, Comparison, Mean, Reference
from hwqat.evaluation.exact_match import Grader, standard_error
from hwqat.evaluation.perplexity import scored_tokens
from hwqat.evaluation.tasks import PlannedTasks
from hwqat.inference.model import inference_model
from hwqat.inference.self_text import write_self_text
from hwqat.kernels.device import DeviceContext
from hwqat.models.prediction import LanguageModel
from hwqat.models.spec import auto_class, quiet
from hwqat.models.weights import Weights
from hwqat.planning.context import RunContext
from hwqat.sources.accounting import check_none_missing
from hwqat.sources.files import weight_files
from hwqat.sources.location import Location
from hwqat.sources.reading import reading
from hwqat.sources.source import ModelSource
from hwqat.targets.registry import find_target
from hwqat.targets.saving import read_weights


@dataclass(frozen=True)
class Rival:
    name: str
    bytes: int
    load: Callable[[], Any]
    note: str | None = None


def compare(
    source: ModelSource,
    others: Sequence[str],
    config: EvalData,
    run: RunContext,
    task_config: TaskConfig | None = None,
) -> Comparison:
    """Measure the `others` against the float model, with one of them in memory at a time."""
    source.check_folder()
    if source.assignment:
        raise UserError(f"{source.name} is quantized. Name the float model first, and then the others.")
    rivals = [open_rival(name, source, run.context) for name in others]
    tasks = task_config and PlannedTasks.of(task_config, source, run.log)
    data, model = run.open_data(config, source), run.load_model(source)
    data = data.with_self(write_self_text(model, source.tokenizer, data, seed=0))
    reference, grader = Reference(model, data.held_out), Grader(source, data.questions)

    def with_tasks(found: Compared, model: LanguageModel) -> Compared:
        right = grader.right(model)
        scores = {
            "exact_match": Mean(value=sum(right) / len(right), error=standard_error(right))
            if right
            else None,
            "tasks": tasks and tasks.run(model, source.tokenizer),
        }
        return found.model_copy(update=scores)

    def measured(rival: Rival) -> Compared:
        found = reference.compare(rival.name, rival.bytes, module := rival.load(), rival.note)
        return with_tasks(found, LanguageModel(module, source, run.context))

    found = [with_tasks(reference.compare(source.name, _bytes(source.folders[0])), model)]
    del model
    return Comparison(
        data=data.description,
        tokens=scored_tokens(data.held_out),
        answers=len(data.questions),
        models=[*found, *map(measured, rivals)],
    )


def open_rival(name: str, exact: ModelSource, context: DeviceContext) -> Rival:
    path = Path(name).expanduser()
    if path.is_file() or path.suffix == ".gguf":
        return _gguf(name, path, exact, context)
    location, trust = Location.find(name), exact.trust_remote_code
    if location.file("config.json"):
        with reading("config", name):
            config = AutoConfig.from_pretrained(location.name, trust_remote_code=trust)
        if not hasattr(config, "hwqat") and hasattr(config, "quantization"):
            raise UserError(f"{name} is another tool's MLX folder, which hwqat cannot read.")
        if not hasattr(config, "hwqat") and getattr(config, "quantization_config", None):
            return _foreign(name, location.fetch(), config, trust, context)
    source = ModelSource(name, trust)
    source.check_folder()
    if source.vocabulary != exact.vocabulary:
        raise UserError(f"{name} has {source.vocabulary:,} tokens, and {exact.name} {exact.vocabulary:,}.")
    size = _bytes(source.folders[0])
    return Rival(name, size, lambda: inference_model(source, read_weights(source), context).module)


def _gguf(name: str, path: Path, exact: ModelSource, context: DeviceContext) -> Rival:
    file: Any = find_target("gguf")(exact)
    with reading("weights", name):
        floats = file.reader(path)

    def load() -> Any:
        weights = Weights(exact, None, GenerationConfig(), floats().__getitem__)
        return weights.assemble(torch.float32).to(context.device)

    note = "Its weights ran in torch. llama.cpp also rounds the activations, which adds a little KL."
    return Rival(name, path.stat().st_size, load, note)


def _foreign(name: str, folder: Path, config: Any, trust: bool, context: DeviceContext) -> Rival:
    """Open a model that another tool quantized, whose library transformers may need."""

    def load() -> Any:
        with reading("weights", name), quiet():
            model, info = auto_class(config, trust).from_pretrained(
                folder, trust_remote_code=trust, use_kernels=False, output_loading_info=True
            )
        check_none_missing(name, info["missing_keys"])
        return model.to(context.device)

    return Rival(name, _bytes(folder), load, "It ran as transformers loads it, in its own dtype.")


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in weight_files(folder) or folder.glob("*.safetensors"))
