"""A model's distance from the float one, token by token, as means with their standard errors."""

from collections.abc import Sequence
from math import exp, sqrt
from typing import Any, Literal

import torch
from torch import Tensor

from hwqat.data.batches import Batch
from hwqat.data.samples import Corpus
from hwqat.errors import UserError
from hwqat.kernels.reference import token_kl
from hwqat.models.prediction import LanguageModel, Prediction
from hwqat.output.report import Record, TaskScores
from hwqat.terminal import progress


class Mean(Record):
    value: float
    error: float | None
    """The standard error. It treats a row as one draw, since its tokens are not independent."""


class Compared(Record):
    name: str
    bytes: int
    kl: Mean
    top1: Mean
    perplexity: Mean
    exact_match: Mean | None = None
    tasks: TaskScores | None = None
    note: str | None = None


class Comparison(Record):
    format_version: Literal[1] = 1
    data: str
    tokens: int
    answers: int = 0
    """How many rows the exact match is measured on."""
    models: list[Compared]
    """The float model is first."""


class Reference:
    """The float model's predictions on some rows. They stop before its head, so they are small."""

    @torch.no_grad()
    def __init__(self, model: LanguageModel, rows: Corpus) -> None:
        self._batches = [Batch.of(row.parts()[:1], model.context.device) for row in rows]
        self._predictions: list[Prediction] = [model.predict(batch) for batch in self._batches]

    @torch.no_grad()
    def compare(self, name: str, size: int, module: Any = None, note: str | None = None) -> Compared:
        """Measure a `module` against the float model, or without one the float model against itself."""
        sums = []
        with progress(f"Measuring {name}", len(self._batches)) as advance:
            for batch, prediction in zip(self._batches, self._predictions, strict=True):
                exact = theirs = prediction.logits(slice(None))
                if module is not None:
                    logits = module(input_ids=batch.input_ids, use_cache=False).logits
                    theirs = logits[0].index_select(0, batch.supervised).float()
                if theirs.shape != exact.shape or not theirs.isfinite().all():
                    raise UserError(f"{name} gives logits that are not finite, or for another vocabulary.")
                sums.append(_sums(exact, theirs, batch.targets))
                advance("")
        counts = [len(batch.targets) for batch in self._batches]
        kl, top1, loss = (mean_of(column, counts) for column in zip(*sums, strict=True))
        value = exp(min(loss.value, 700))
        perplexity = Mean(value=value, error=loss.error and loss.error * value)
        return Compared(name=name, bytes=size, kl=kl, top1=top1, perplexity=perplexity, note=note)


def _sums(exact: Tensor, theirs: Tensor, targets: Tensor) -> tuple[float, float, float]:
    p, q = exact.log_softmax(-1), theirs.log_softmax(-1)
    kl, same = token_kl(p, q), exact.argmax(-1) == theirs.argmax(-1)
    return max(0.0, float(kl.sum())), float(same.sum()), -float(q.gather(1, targets.unsqueeze(1)).sum())


def mean_of(sums: Sequence[float], counts: Sequence[int]) -> Mean:
    """Return the mean over tokens, from each row's sum and count. One row gives no standard error."""
    mean, rows = sum(sums) / sum(counts), len(sums)
    squares = sum((total - mean * count) ** 2 for total, count in zip(sums, counts, strict=True))
    return Mean(value=mean, error=sqrt(squares * rows / (rows - 1)) / sum(counts) if rows > 1 else None)
