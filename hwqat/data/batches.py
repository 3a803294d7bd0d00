"""Samples to tensors, in an order that depends on nothing but the seed and the step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil

import numpy as np
import torch
from torch import Tensor

from hwqat.data.samples import IGNORE, Corpus, Sample


@dataclass(frozen=True)
class Batch:
    """Rows padded on the right, where a causal model needs no mask."""

    input_ids: Tensor
    """(rows, length)"""
    position_ids: Tensor | None
    """(rows, length), for packed rows. From these transformers keeps their samples apart."""
    supervised: Tensor
    """(targets,): the flat index of each position whose next token is learnt."""
    targets: Tensor
    """(targets,): those next tokens."""
    tokens: int
    """The number of tokens, without the padding."""
    lengths: tuple[tuple[int, ...], ...] = ()
    """The lengths of the samples in each packed row."""
    rows: Sequence[Sample] = ()
    images: Mapping[str, Tensor] = field(default_factory=dict)
    """What the model's processor made of the rows' images, as the model's keyword arguments."""

    @classmethod
    def of(cls, samples: Sequence[Sample], device: torch.device, pairs: bool = False) -> "Batch":
        """Pad samples into a batch. With `pairs`, every chosen response comes before every rejected one."""
        if pairs:
            samples = [sample.parts()[side] for side in (0, 1) for sample in samples]
        length = max(map(len, samples))
        table = np.zeros((3, len(samples), length), np.int64)
        table[1], table[2] = IGNORE, np.arange(length)
        for row, sample in enumerate(samples):
            table[:, row, : len(sample)] = sample.table
        ids, labels, positions = torch.from_numpy(table)
        following = labels.flatten().roll(-1)  # a row's first label is always ignored
        supervised = (following != IGNORE).nonzero().flatten()
        packed = bool((positions != torch.arange(length)).any())
        return cls(
            ids.to(device),
            positions.to(device) if packed else None,
            supervised.to(device),
            following[supervised].to(device),
            sum(map(len, samples)),
            tuple(tuple(map(len, sample.parts())) for sample in samples) if packed else (),
            samples,
            image_inputs(samples, length, device),
        )


def image_inputs(rows: Sequence[Sample], length: int, device: torch.device) -> dict[str, Tensor]:
    processing = next((one.processing for row in rows for one in row.pictures), None)
    return {key: x.to(device) for key, x in processing.inputs(rows, length).items()} if processing else {}


def deal(samples: Sequence[Sample], size: int, rank: int, ranks: int) -> list[Sequence[Sample]]:
    """Return one rank's micro-batches. Each rank gets as many, so the last ones may be empty."""
    return [samples[start + rank * size :][:size] for start in range(0, len(samples), size * ranks)]


def epoch_steps(rows: int, rows_per_step: int, most: int | None) -> int:
    return min(ceil(rows / rows_per_step), most or rows)


@dataclass(eq=False)
class Order:
    """The rows of each step. An epoch ends with a short step, so that every row is seen once in it."""

    corpus: Corpus
    rows_per_step: int
    seed: int
    shuffle: bool
    most_steps: int | None = None

    def __post_init__(self) -> None:
        self.steps_per_epoch = epoch_steps(len(self.corpus), self.rows_per_step, self.most_steps)
        self._epoch = -1
        self._indexes = np.arange(len(self.corpus))

    def rows(self, step: int) -> list[Sample]:
        """Return the rows of a step, which counts from 0."""
        epoch, place = divmod(step, self.steps_per_epoch)
        if self.shuffle and epoch != self._epoch:
            self._epoch = epoch
            self._indexes = np.random.default_rng([self.seed, epoch]).permutation(len(self.corpus))
        start = place * self.rows_per_step
        return [self.corpus[int(index)] for index in self._indexes[start : start + self.rows_per_step]]
