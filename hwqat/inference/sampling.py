"""Sampling many rows at once, each after an opening of its own length, from given random numbers."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor
from transformers import GenerationConfig

from hwqat.distributed import collectives, world
from hwqat.inference.generation import TextGenerator
from hwqat.models.prediction import LanguageModel
from hwqat.terminal import progress

MAX_ROWS_AT_ONCE = 160
OPEN = -1  # a place where the model is to choose the token


@dataclass(frozen=True)
class Sampler:
    model: LanguageModel
    title: str
    """For the progress bar."""
    temperature: float = 1.0
    top_k: int | None = None
    stops: Collection[int] = ()
    """Once every row has chosen one of these, the rest is not written."""

    def __call__(self, given: Tensor, draws: Tensor) -> Iterator[list[int]]:
        """Yield the (rows, length) `given` rows, with each `OPEN` place chosen by its number in `draws`.

        Those numbers are uniform from 0 to 1. The ranks share the rows.
        """
        model, device, ranks = self.model.module, self.model.context.device, collectives.size()
        # torch's attention kernels are tiled for long queries. For one token a row, plain products win.
        attention = model.config._attn_implementation
        if not self.model.context.model_kernels.attention:
            model.set_attn_implementation("eager")
        # Its own settings, such as a repetition penalty, would fill in whatever is not set here.
        settings, model.generation_config = model.generation_config, GenerationConfig()
        generate = TextGenerator(self.model, narrow_cache=True)
        rounds = ceil(len(given) / (self._rows_at_once(generate, given.shape[1]) * ranks))
        opening = min(int((given != OPEN).all(0).cumprod(0).sum()), given.shape[1] - 1)
        try:
            with progress(self.title, rounds * (given.shape[1] - opening)) as advance:
                parts = torch.arange(len(given)).tensor_split(rounds * ranks)
                for start in range(0, len(parts), ranks):
                    shares = parts[start : start + ranks]
                    # A sharded model needs every rank in every pass, so one without rows repeats the lead's.
                    rows = shares[world.rank()] if len(shares[world.rank()]) else shares[0]
                    own = self._write(
                        generate, given[rows].to(device), draws[rows].to(device), opening, advance
                    )
                    for wanted, written in zip(shares, collectives.gather(own.tolist()), strict=True):
                        yield from written[: len(wanted)]
        finally:
            model.generation_config = settings
            model.set_attn_implementation(attention)

    def _write(
        self,
        generate: TextGenerator,
        given: Tensor,
        draws: Tensor,
        opening: int,
        advance: Callable[[str], None],
    ) -> Tensor:
        stops = torch.tensor(list(self.stops), device=given.device)

        def choose(ids: Tensor, scores: Tensor) -> Tensor:
            place = ids.shape[1]
            drawn = self._draw(scores, draws[:, place, None])
            token = torch.where(given[:, place, None] == OPEN, drawn, given[:, place, None])
            advance("")
            return scores.zero_().scatter_(1, token, 1.0)

        def all_stopped(ids: Tensor, *_: object, **__: object) -> Tensor:
            chosen = (ids.unsqueeze(2) == stops).any(2) & (given[:, : ids.shape[1]] == OPEN)
            return chosen.any(1).all().expand(len(ids))

        # Ranks must all take the same number of passes.
        criteria = [all_stopped] if self.stops and world.size() == 1 else []
        options = {"do_sample": False, "logits_processor": [choose], "stopping_criteria": criteria}
        return generate(given[:, :opening], given.shape[1] - opening, **options)

    def _draw(self, scores: Tensor, draws: Tensor) -> Tensor:
        """Invert the distribution function, which takes one random number a row, and not one a token."""
        likeliest = scores.topk(min(self.top_k, scores.shape[1])) if self.top_k else None
        scores = likeliest.values if likeliest else scores
        cumulative = (scores if self.temperature == 1 else scores / self.temperature).softmax(-1).cumsum_(-1)
        drawn = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).clamp_(max=scores.shape[1] - 1)
        return likeliest.indices.gather(1, drawn) if likeliest else drawn

    def _rows_at_once(self, generate: TextGenerator, length: int) -> int:
        """Return how many keep the KV cache within the memory plan, and within 1 GB or the fp32 weights."""
        most_bytes = min(
            self.model.context.memory.kv_cache_bytes, max(4 * self.model.structure.parameters, 1e9)
        )
        return int(min(MAX_ROWS_AT_ONCE, max(1, most_bytes // generate.cache_bytes(length))))
