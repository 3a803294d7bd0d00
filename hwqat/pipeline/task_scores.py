"""The stages that tell whether a model still does its job: lm-eval's tasks, and the held-out answers."""

from collections.abc import Iterator, Sequence
from math import hypot, sqrt
from pathlib import Path
from typing import Any

from hwqat.evaluation.exact_match import Grader
from hwqat.models.prediction import LanguageModel
from hwqat.output.report import EXACT_MATCH, Change, Mistake, TaskScores
from hwqat.output.tables import error_key
from hwqat.pipeline.measuring import Reference
from hwqat.pipeline.run import Lazy, Run

MISTAKES = 5  # for the report
SHARES = "acc", "acc_norm", "exact_match"  # those of lm-eval's metrics that are a share of right answers


def float_tasks(run: Run, float_model: Lazy[LanguageModel]) -> TaskScores | None:
    """Return lm-eval's scores of the source. Task data that cannot be loaded ends the run here, early."""
    if not (tasks := run.plan.tasks):
        return None

    def write(_: Path) -> dict[str, Any]:
        return {"scores": tasks.run(float_model(), run.setup.source.tokenizer)}

    return dict(run.cache.given(tasks.fingerprint).once("tasks", write, lasting=True).record["scores"])


def find_mistakes(
    run: Run, reference: Reference, right: Sequence[bool], model: Lazy[LanguageModel]
) -> list[Mistake]:
    """Return a few rows that the source answers rightly and the model does not."""
    if not (lost := [place for place, was in enumerate(reference.right) if was and not right[place]]):
        return []
    with run.context.stage("measuring"):
        return Grader(run.setup.source, reference.data.questions).mistakes(model(), lost[:MISTAKES])


def change_of_answers(before: Sequence[bool], after: Sequence[bool]) -> Iterator[Change]:
    """Yield the change in exact match. Both models answer the same rows, so only those that differ count."""
    if rows := len(before):
        differing = sum(one != other for one, other in zip(before, after, strict=True))
        yield Change(
            name=EXACT_MATCH, before=sum(before) / rows, after=sum(after) / rows, error=sqrt(differing) / rows
        )


def changes_of_tasks(before: TaskScores | None, after: TaskScores | None) -> Iterator[Change]:
    for task, metrics in (after or {}).items():
        for key, value in metrics.items():
            if before and key.partition(",")[0] in SHARES:
                noise = hypot(before[task].get(error_key(key), 0), metrics.get(error_key(key), 0))
                yield Change(name=f"{task} {key}", before=before[task][key], after=value, error=noise)
