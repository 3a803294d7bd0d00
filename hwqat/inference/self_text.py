"""`self` data: varied text that the float model writes, so that a run needs no data of its own."""

from collections.abc import Iterator
from itertools import chain, islice
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from hwqat.data.encoding import opening_tokens
from hwqat.data.samples import Corpus, Sample
from hwqat.data.splits import Splits
from hwqat.distributed import collectives, world
from hwqat.inference.generation import TextGenerator
from hwqat.models.prediction import LanguageModel
from hwqat.terminal import progress

MAX_ROWS_AT_ONCE = 160

Tasks = tuple[Tensor, Tensor]
"""(rows, length) tokens, with -1 where the model is to choose, and the uniform numbers that it chooses by."""


def write_self_text(float_model: LanguageModel, tokenizer: Any, data: Splits, seed: int) -> Iterator[Sample]:
    """Return all the rows that `data` lacks, in the order that `Splits.with_self` takes them."""
    vocabulary = min(len(tokenizer), float_model.module.get_input_embeddings().weight.shape[0])
    by_length: dict[int, dict[int, Tasks]] = {}
    for part, (rows, length) in enumerate(data.to_write):
        if rows:
            random = np.random.default_rng([seed, part] if part else [seed])
            tasks = _tasks(tokenizer, vocabulary, data.chat_opening, rows, length, random)
            by_length.setdefault(length, {})[part] = tasks
    written: dict[int, Corpus] = {}
    for length, alike in by_length.items():  # a few rows take nearly as long to write as many do
        given, draws = map(torch.cat, zip(*alike.values(), strict=True))
        at_once = _rows_at_once(float_model, length) * collectives.size()
        samples = iter(Corpus(_write_rows(float_model, given, draws, ceil(len(given) / at_once))))
        written |= {part: Corpus(islice(samples, len(own))) for part, (own, _) in alike.items()}
    return chain.from_iterable(written[part] for part in sorted(written))


def _tasks(
    tokenizer: Any, vocabulary: int, chat: list[int], rows: int, length: int, random: np.random.Generator
) -> Tasks:
    """Return how each row opens: with a random token, or every fourth with the `chat` opening."""
    firsts = random.choice(np.setdiff1d(np.arange(vocabulary), list(tokenizer.added_tokens_decoder)), rows)
    given, start = torch.full((rows, length), -1), opening_tokens(tokenizer)
    for row, first in enumerate(firsts):
        opening = chat if chat and row % 4 == 3 else [*start, int(first)]
        given[row, : len(opening)] = torch.tensor(opening[:length])
    return given, torch.from_numpy(random.random(given.shape, dtype=np.float32))


def _write_rows(float_model: LanguageModel, given: Tensor, draws: Tensor, rounds: int) -> Iterator[Sample]:
    """Sample at temperature 1, past any end of text, until each row is full. The ranks share each round."""
    model, device, ranks = float_model.module, float_model.context.device, collectives.size()
    # torch's attention kernels are tiled for long queries. For one token a row, plain products are faster.
    attention = model.config._attn_implementation
    if not float_model.context.model_kernels.attention:
        model.set_attn_implementation("eager")
    # Its own settings, such as a repetition penalty, would fill in whatever is not set here.
    settings, model.generation_config = model.generation_config, GenerationConfig()
    generate = TextGenerator(float_model, narrow_cache=True)

    try:
        with progress("Writing", rounds * (given.shape[1] - 1)) as advance:
            parts = torch.arange(len(given)).tensor_split(rounds * ranks)
            for start in range(0, len(parts), ranks):
                shares = parts[start : start + ranks]
                # A sharded model needs every rank in every pass, so one without rows repeats the lead's.
                rows = shares[world.rank()] if len(shares[world.rank()]) else shares[0]
                own = _write(generate, given[rows].to(device), draws[rows].to(device), advance).tolist()
                for wanted, written in zip(shares, collectives.gather(own), strict=True):
                    yield from map(Sample.of, written[: len(wanted)])
    finally:
        model.generation_config = settings
        model.set_attn_implementation(attention)


def _write(generate: TextGenerator, given: Tensor, draws: Tensor, advance: Any) -> Tensor:
    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        # Inverting the distribution function takes one random number a row; multinomial takes one a token.
        place = ids.shape[1]
        cumulative = scores.softmax(-1).cumsum_(-1)
        drawn = torch.searchsorted(cumulative, draws[:, place, None] * cumulative[:, -1:])
        token = torch.where(given[:, place, None] < 0, drawn, given[:, place, None])
        advance("")
        return cumulative.zero_().scatter_(1, token.clamp(max=scores.shape[1] - 1), 1.0)

    return generate(given[:, :1], given.shape[1] - 1, do_sample=False, logits_processor=[choose])


def _rows_at_once(float_model: LanguageModel, length: int) -> int:
    """Return how many keep the KV cache within the memory plan, and within 1 GB or the fp32 weights' size."""
    cache_bytes = float_model.context.memory.kv_cache_bytes
    per_row = TextGenerator(float_model, narrow_cache=True).cache_bytes(length)
    most_bytes = min(cache_bytes, max(4 * float_model.structure.parameters, 1e9))
    return int(min(MAX_ROWS_AT_ONCE, max(1, most_bytes // per_row)))
