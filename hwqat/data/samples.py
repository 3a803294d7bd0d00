"""Tokenized rows, kept on disk so that data may be larger than memory."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

IGNORE = -100
OPEN_ROWS = 64


@dataclass(frozen=True)
class Sample:
    """One sequence, or several joined: a packed row, or a preference pair."""

    table: NDArray[np.int32]
    """(3, tokens): ids, unshifted labels, and positions, which start from 0 in each sequence."""

    @classmethod
    def of(cls, ids: Sequence[int], labels: Sequence[int] | None = None) -> "Sample":
        table = np.array([ids, ids if labels is None else labels, range(len(ids))], dtype=np.int32)
        table[1, :1] = IGNORE  # nothing predicts a first token, so no label crosses into a joined sequence
        return cls(table)

    @classmethod
    def join(cls, samples: Sequence["Sample"]) -> "Sample":
        return cls(np.concatenate([sample.table for sample in samples], axis=1))

    def __len__(self) -> int:
        return int(self.table.shape[1])

    @property
    def supervised(self) -> int:
        return int((self.table[1] != IGNORE).sum())

    def cut(self, length: int) -> "Sample":
        return Sample(self.table[:, :length])

    def parts(self) -> list["Sample"]:
        return [Sample(part) for part in np.split(self.table, np.flatnonzero(self.table[2] == 0)[1:], axis=1)]


class Corpus:
    """Samples in a temporary file. Memory holds eight bytes for each."""

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        for sample in samples:
            self._ends.append(self._ends[-1] + self._file.write(sample.table.tobytes()))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Sample:
        start, end = self._ends[index], self._ends[index + 1]
        return Sample(
            np.frombuffer(os.pread(self._file.fileno(), end - start, start), np.int32).reshape(3, -1)
        )

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    @property
    def tokens(self) -> int:
        return self._ends[-1] // 12

    def spread(self, tokens: int | None, most: int) -> list[int]:
        """Evenly spaced indexes of at least one sample, at most `most`, with about `tokens` tokens."""
        count = max(1, most if tokens is None else min(most, tokens * len(self) // self.tokens))
        return [(2 * i + 1) * len(self) // (2 * count) for i in range(count)]


def pack(samples: Iterable[Sample], length: int) -> Iterator[Sample]:
    """Put each sample, whole, in the first of a few open rows that has room for it."""
    rows: list[list[Sample]] = []
    room: list[int] = []
    for sample in samples:
        index = next((i for i, free in enumerate(room) if free >= len(sample)), len(rows))
        if index == len(rows):
            rows.append([])
            room.append(length)
        rows[index].append(sample)
        room[index] -= len(sample)
        if len(rows) > OPEN_ROWS:
            room.pop(0)
            yield Sample.join(rows.pop(0))
    yield from map(Sample.join, rows)
