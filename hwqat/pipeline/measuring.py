"""The stages that run the float model, and measuring the run's other models against it.

On several ranks all of them measure the same rows, and so keep in step.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hwqat.data.batches import Batch
from hwqat.data.samples import Corpus, Sample
from hwqat.data.splits import Splits
from hwqat.distributed import collectives
from hwqat.errors import UserError
from hwqat.evaluation.continuations import continuations
from hwqat.evaluation.exact_match import Grader, with_exact_match
from hwqat.evaluation.perplexity import hidden_states, score, score_float
from hwqat.inference.int8_model import int8_model
from hwqat.inference.self_text import write_self_text
from hwqat.models.prediction import LanguageModel, LogitTransform, Prediction
from hwqat.output.report import Continuation, Experts, Layer, Record, Score, Speed, Stage
from hwqat.output.stage_cache import Entry, StageCache, Write, load_tensors, save_tensors
from hwqat.pipeline.run import Lazy, Run
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import Saved, read_weights
from hwqat.terminal import say
from hwqat.train.fsdp import reshard

SCORED = "held_out", "validation"
FAR_BEHIND = 2  # times another model's KL


@dataclass(frozen=True)
class Reference:
    """The float model on the held-out and the validation rows. Without such rows it is empty."""

    data: Splits
    score: Score | None
    predictions: dict[str, list[Prediction]]
    continuations: list[str]
    right: list[bool]
    """For each of the data's questions, whether its answer is."""


class Measured(Record):
    """What is known of a saved model."""

    layers: list[Layer]
    quantized_share: float
    score: Score | None = None
    right: list[bool] = []
    validation_kl: float | None = None
    experts: Experts | None = None
    speed: Speed | None = None


@dataclass(frozen=True)
class Candidate:
    """A model that the run may ship, whose files are in the cache."""

    entry: Entry
    measured: Measured


def load_float(run: Run) -> LanguageModel:
    return run.setup.float_model(run.weights())


def load_data(run: Run, float_model: Lazy[LanguageModel]) -> Splits:
    """Return the planned data, with the `self` rows that the float model writes."""
    data, seed, source = run.plan.data, run.plan.config.seed, run.setup.source

    def write() -> Iterator[Sample]:
        model = None if run.setup.sharding else int8_model(source, run.weights(), run.context)
        return write_self_text(model or float_model(), source.tokenizer, data, seed)

    if not any(rows for rows, _ in data.to_write):
        return data
    return data.with_self(
        kept_rows(run, run.cache.given(seed, data.to_write, data.chat_opening), "text", write)
    )


def kept_rows(
    run: Run, cache: StageCache, stage: str, make: Callable[[], Iterable[Sample]]
) -> Iterator[Sample]:
    """Yield the rows that `make` has a model write, unless the cache has them."""

    def write(folder: Path) -> dict[str, Any]:
        with run.context.stage("writing"):
            rows = Corpus(make())
        lines = (json.dumps({"input_ids": row.table[0].tolist()}) + "\n" for row in rows)
        collectives.on_lead(lambda: (folder / "self.jsonl").write_text("".join(lines)))
        return {}

    with (cache.once(stage, write, lasting=True).folder / "self.jsonl").open() as file:
        yield from (Sample.of(json.loads(line)["input_ids"]) for line in file)


def measure_float(run: Run, data: Splits, float_model: Lazy[LanguageModel]) -> Reference:
    """Score the float model, and keep its predictions, so that it need not stay loaded."""
    source, samples = run.setup.source, run.plan.config.report_samples

    def write(folder: Path) -> dict[str, Any]:
        say("Measuring the float model")
        with run.context.stage("measuring"):
            model, size = float_model(), source.structure.parameters * source.dtype.itemsize
            if data.packed:
                _check_packing(model)
            found, held_out = score_float(model, data.held_out, size)
            found = with_exact_match(found, right := Grader(source, data.questions).right(model))
            head = held_out[0]
            validation = hidden_states(model, data.validation) if len(data.validation) else []
            texts = [text for _, text in continuations(model, source, data.held_out, samples)]
        lists = zip(SCORED, ([one.hidden for one in held_out], validation), strict=True)
        tensors = {f"{part} {number}": one for part, own in lists for number, one in enumerate(own)}
        tensors |= {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})
        return save_tensors(
            folder,
            tensors,
            score=found.model_dump(),
            transform=asdict(head.transform),
            texts=texts,
            right=right,
        )

    if not len(data.held_out):
        float_model.release()
        return Reference(data, None, {}, [], [])
    entry = run.cache.given(_scored_rows(data), samples, data.packed).once("float", write, lasting=True)
    float_model.release()
    tensors, record = load_tensors(entry), entry.record
    head = tensors["weight"], tensors.get("bias"), LogitTransform(**record["transform"]), run.context.matmul
    counts = {part: sum(key.startswith(part) for key in tensors) for part in SCORED}
    predictions = {
        part: [Prediction(tensors[f"{part} {n}"], *head) for n in range(counts[part])] for part in SCORED
    }
    return Reference(data, Score(**record["score"]), predictions, record["texts"], record["right"])


def candidate(
    run: Run,
    reference: Reference,
    keep: Callable[[Write], Entry],
    make: Callable[[Path], tuple[Saved, dict[str, Any]]],
    validates: bool = True,
) -> Candidate:
    """Return a model with its scores. `make` saves it and adds to what is known, and `keep` caches that."""

    scored = partial(_scored, run, reference, validates)

    def write(folder: Path) -> dict[str, Any]:
        saved, facts = make(folder)
        measured = Measured(layers=saved.layers, quantized_share=saved.quantized_share, **facts)
        measured = scored(measured, lambda: run.setup.packed_model(saved.source, saved.weights))
        return {"measured": measured.model_dump(), "rows": _scored_rows(reference.data)}

    measured = Measured(**(entry := keep(write)).record["measured"])
    if entry.record.get("rows") != _scored_rows(reference.data):
        measured = scored(measured, lambda: reopened(run, entry.folder))
    return Candidate(entry, measured)


def validate_rounding(
    run: Run, reference: Reference, candidates: Mapping[Stage, Candidate]
) -> dict[Stage, Candidate]:
    """Return the candidates, with a KL on the validation rows for plain rounding too.

    If those and the held-out rows are all `self` text, they are alike. A model that is far behind on the
    held-out ones then cannot win, and is not measured again.
    """
    if not len(reference.data.validation) or candidates["ptq"].measured.validation_kl is not None:
        return dict(candidates)
    kls = {stage: one.measured.score.kl or 0 for stage, one in candidates.items() if one.measured.score}
    rounded, kl = candidates["ptq"], math.inf
    if scores_users_rows(run) or kls["ptq"] <= FAR_BEHIND * min(kls.values()):
        with run.context.stage("measuring"):
            kl = _validation_kl(reopened(run, rounded.entry.folder), reference)
    measured = rounded.measured.model_copy(update={"validation_kl": kl})
    return {**candidates, "ptq": replace(rounded, measured=measured)}


def scores_users_rows(run: Run) -> bool:
    """Return whether any held-out or validation row is the user's own, and not `self` text."""
    return bool(len(run.plan.data.held_out) or len(run.plan.data.validation))


def write_samples(run: Run, reference: Reference, model: Lazy[LanguageModel]) -> list[Continuation]:
    """Return what the model writes for the rows that the float model continued."""
    if not (before := reference.continuations):
        return []
    with run.context.stage("measuring"):
        after = continuations(model(), run.setup.source, reference.data.held_out, len(before))
    return [
        Continuation(prompt=one, before=old, after=new)
        for (one, new), old in zip(after, before, strict=False)
    ]


def _scored(
    run: Run, reference: Reference, validates: bool, measured: Measured, load: Callable[[], LanguageModel]
) -> Measured:
    if reference.score is None:
        return measured
    data, size = reference.data, sum(one.bytes for one in measured.layers)
    with run.context.stage("measuring"):
        found = score(model := load(), data.held_out, size, reference.predictions["held_out"])
        found = with_exact_match(found, right := Grader(run.setup.source, data.questions).right(model))
        kl = _validation_kl(model, reference) if validates and len(data.validation) else None
    return measured.model_copy(update={"score": found, "right": right, "validation_kl": kl})


def _validation_kl(model: LanguageModel, reference: Reference) -> float:
    return score(model, reference.data.validation, 0, reference.predictions["validation"]).kl or 0.0


def reopened(run: Run, folder: Path) -> LanguageModel:
    source = ModelSource(str(folder), run.setup.source.trust_remote_code)
    return run.setup.packed_model(source, read_weights(source))


def _scored_rows(data: Splits) -> list[int]:
    return [data.held_out.checksum, data.validation.checksum, data.questions.checksum]


@torch.no_grad()
def _check_packing(model: LanguageModel) -> None:
    """Refuse a model that builds its own masks, and so would let packed samples see each other."""
    rows = [
        Sample.join([Sample.of(first, [-100] * 3), Sample.of([3, 4, 5])]) for first in ([1, 2, 3], [6, 7, 8])
    ]
    one, other = (model.predict(Batch.of([row], model.context.device)).hidden.float() for row in rows)
    reshard(model.module)
    if not torch.allclose(one, other, atol=1e-5):
        raise UserError("This model cannot keep packed samples apart. Set data.packed=false.")
