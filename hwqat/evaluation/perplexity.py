"""Perplexity on held-out data, and KL from the float model."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from hwqat.backend.hook_results import Matmul
from hwqat.data.batches import Batch
from hwqat.data.samples import Corpus
from hwqat.errors import RunError
from hwqat.models.losses import token_loss
from hwqat.models.prediction import LanguageModel, Prediction, Shaping
from hwqat.output.report import Score

TOKENS_AT_ONCE = 1024


class Yardstick:
    """Remembers the float model's predictions before its head, so that it need not stay loaded."""

    def __init__(self, held_out: Corpus) -> None:
        self._held_out = held_out
        self._float: list[Prediction] = []
        self.tokens = sum(sample.parts()[0].supervised for sample in held_out)

    @torch.no_grad()
    def measure_float(self, model: LanguageModel, size: int) -> Score:
        loss = 0.0
        for batch in self._batches(model):
            prediction = model.predict(batch)
            loss += float(token_loss(prediction, batch.targets)[0])
            first = self._float[0] if self._float else prediction.with_head_on(torch.device("cpu"))
            self._float.append(replace(first, hidden=prediction.hidden.cpu()))
        return self._score(loss, 0.0, size)

    @torch.no_grad()
    def measure(self, model: LanguageModel, size: int) -> Score:
        """With a KL, if the float model has been measured."""
        loss = kl = 0.0
        device = model.plan.device
        head = self._float[0].with_head_on(device) if self._float else None
        for index, batch in enumerate(self._batches(model)):
            teacher = None
            if head is not None:
                teacher = replace(head, hidden=self._float[index].hidden.to(device))
            _, batch_loss, batch_kl = token_loss(model.predict(batch), batch.targets, teacher)
            loss, kl = loss + float(batch_loss), kl + float(batch_kl)
        return self._score(loss, None if head is None else max(kl, 0.0) / self.tokens, size)

    def remembered(self) -> tuple[dict[str, Tensor], Shaping]:
        """What `measure_float` left, for `recall`."""
        first = self._float[0]
        tensors = {f"hidden.{index}": one.hidden for index, one in enumerate(self._float)}
        bias = {} if first.bias is None else {"bias": first.bias}
        return tensors | bias | {"weight": first.weight}, first.shaping

    def recall(self, tensors: dict[str, Tensor], shaping: Shaping, matmul: Matmul) -> None:
        count = sum(name.startswith("hidden.") for name in tensors)
        self._float = [
            Prediction(tensors[f"hidden.{index}"], tensors["weight"], tensors.get("bias"), shaping, matmul)
            for index in range(count)
        ]

    def _score(self, loss: float, kl: float | None, size: int) -> Score:
        if not math.isfinite(loss):
            raise RunError(
                "The loss on the held-out data is not finite: the model's weights hold NaN or overflow."
            )
        return Score(perplexity=math.exp(min(loss / self.tokens, 700)), kl=kl, bytes=size)

    def _batches(self, model: LanguageModel) -> Iterator[Batch]:
        samples = (sample.parts()[0] for sample in self._held_out)  # of a preference pair, the chosen one
        rows = max(1, TOKENS_AT_ONCE * len(self._held_out) // self._held_out.tokens)
        while some := list(islice(samples, rows)):
            yield Batch.of(some, model.plan.device)
