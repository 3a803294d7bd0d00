"""`self` data: varied text that the float model writes, so that a run needs no data of its own."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwqat.data.encoding import opening_tokens
from hwqat.data.samples import Corpus, Sample
from hwqat.data.splits import Splits
from hwqat.inference.sampling import OPEN, Sampler
from hwqat.models.prediction import LanguageModel

Tasks = tuple[Tensor, Tensor]
"""The given tokens and the draws for a `Sampler`."""


def write_self_text(float_model: LanguageModel, tokenizer: Any, data: Splits, seed: int) -> Iterator[Sample]:
    """Return all the rows that `data` lacks, in the order that `Splits.with_self` takes them.

    They are sampled at temperature 1, and go on past any end of text until they are full.
    """
    vocabulary = min(len(tokenizer), float_model.module.get_input_embeddings().weight.shape[0])
    by_length: dict[int, dict[int, Tasks]] = {}
    for part, (rows, length) in enumerate(data.to_write):
        if rows:
            random = np.random.default_rng([seed, part] if part else [seed])
            tasks = _tasks(tokenizer, vocabulary, data.chat_opening, rows, length, random)
            by_length.setdefault(length, {})[part] = tasks
    written: dict[int, Corpus] = {}
    for alike in by_length.values():  # a few rows take nearly as long to write as many do
        given, draws = map(torch.cat, zip(*alike.values(), strict=True))
        samples = iter(Corpus(map(Sample.of, Sampler(float_model, "Writing")(given, draws))))
        written |= {part: Corpus(islice(samples, len(own))) for part, (own, _) in alike.items()}
    return chain.from_iterable(written[part] for part in sorted(written))


def _tasks(
    tokenizer: Any, vocabulary: int, chat: list[int], rows: int, length: int, random: np.random.Generator
) -> Tasks:
    """Return how each row opens: with a random token, or every fourth with the `chat` opening."""
    firsts = random.choice(np.setdiff1d(np.arange(vocabulary), list(tokenizer.added_tokens_decoder)), rows)
    given, start = torch.full((rows, length), OPEN), opening_tokens(tokenizer)
    for row, first in enumerate(firsts):
        opening = chat if chat and row % 4 == 3 else [*start, int(first)]
        given[row, : len(opening)] = torch.tensor(opening[:length])
    return given, torch.from_numpy(random.random(given.shape, dtype=np.float32))
