"""Perplexity on held-out data, and KL from the float model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from hwqat.data.batches import Batch
from hwqat.data.samples import Corpus
from hwqat.errors import RunError
from hwqat.losses.token_losses import token_loss, token_scores
from hwqat.models.prediction import LanguageModel, Prediction
from hwqat.output.report import Score

TOKENS_AT_ONCE = 1024


def scored_tokens(held_out: Corpus) -> int:
    return sum(sample.parts()[0].supervised for sample in held_out)


@torch.no_grad()
def score_float(model: LanguageModel, held_out: Corpus, size: int) -> tuple[Score, list[Prediction]]:
    """Return the float model's score, and its predictions before the head, on the host, for a later KL.

    They share one copy of the head.
    """
    loss, predictions = 0.0, list[Prediction]()
    for batch in batches(model, held_out):
        prediction = model.predict(batch)
        loss += float(token_loss(prediction, batch.targets)[0])
        first = predictions[0] if predictions else prediction.with_own_head(model.context.memory.spill)
        predictions.append(replace(first, hidden=prediction.hidden.cpu()))
    return _score(loss, scored_tokens(held_out), size, 0.0, 1.0), predictions


@torch.no_grad()
def hidden_states(model: LanguageModel, rows: Corpus) -> list[Tensor]:
    """Return what the head is given for each batch, on the host."""
    return [model.predict(batch).hidden.cpu() for batch in batches(model, rows)]


@torch.no_grad()
def score(model: LanguageModel, held_out: Corpus, size: int, of_float: Sequence[Prediction] = ()) -> Score:
    """Return the model's score, with a KL and top-1 agreement if given the float model's predictions."""
    loss = kl = agreeing = 0.0
    head = of_float[0].with_head_on(model.context.device) if of_float else None
    for index, batch in enumerate(batches(model, held_out)):
        teacher = head and replace(head, hidden=of_float[index].hidden.to(model.context.device))
        sums = token_scores(model.predict(batch), batch.targets, teacher)
        loss, kl, agreeing = (total + one for total, one in zip((loss, kl, agreeing), sums, strict=True))
    tokens = scored_tokens(held_out)
    return _score(loss, tokens, size, *((max(kl, 0.0) / tokens, agreeing / tokens) if head else ()))


def _score(loss: float, tokens: int, size: int, kl: float | None = None, top1: float | None = None) -> Score:
    if not math.isfinite(loss):
        cause = "the model's weights hold NaN or overflow"
        raise RunError(f"The loss on the held-out data is not finite: {cause}.")
    return Score(perplexity=math.exp(min(loss / tokens, 700)), kl=kl, bytes=size, top1=top1)


def batches(model: LanguageModel, held_out: Corpus) -> Iterator[Batch]:
    """Yield the rows in order, in batches of about `TOKENS_AT_ONCE`."""
    samples = (sample.parts()[0] for sample in held_out)  # of a preference pair, the chosen one
    rows = max(1, TOKENS_AT_ONCE * len(held_out) // held_out.tokens)
    for some in model.context.memory.each(iter(lambda: list(islice(samples, rows)), [])):
        yield Batch.of(some, model.context.device)
