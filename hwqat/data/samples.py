"""Tokenized rows, kept on disk so that data may be larger than memory."""

import os
import pickle
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

IGNORE = -100
OPEN_ROWS = 64


class ImageInputs(Protocol):
    def inputs(self, rows: Sequence["Sample"], length: int) -> dict[str, Any]:
        """Return the model's keyword arguments for the images of those rows."""


@dataclass(frozen=True)
class Pictures:
    """A sequence's images, as they are stored. Their tensors are far larger, and are made for each batch."""

    text: str
    """The sequence's text, with a placeholder for each image."""
    files: tuple[Path | bytes, ...]
    checksum: int
    end: int
    """The number of tokens up to the end of the last image."""
    processing: ImageInputs | None


@dataclass(frozen=True)
class Sample:
    """One sequence, or several joined: a packed row, or a preference pair."""

    table: NDArray[np.int32]
    """(3, tokens): ids, unshifted labels, and positions, which start from 0 in each sequence."""
    pictures: tuple[Pictures, ...] = ()
    """The images of each sequence, or empty if none has any."""

    @classmethod
    def of(cls, ids: Sequence[int], labels: Sequence[int] | None = None) -> "Sample":
        table = np.array([ids, ids if labels is None else labels, range(len(ids))], dtype=np.int32)
        table[1, :1] = IGNORE  # nothing predicts a first token, so no label crosses into a joined sequence
        return cls(table)

    @classmethod
    def join(cls, samples: Sequence["Sample"]) -> "Sample":
        pictures = tuple(one for sample in samples for one in sample.pictures)
        return cls(np.concatenate([sample.table for sample in samples], axis=1), pictures)

    def __len__(self) -> int:
        return int(self.table.shape[1])

    @property
    def supervised(self) -> int:
        return int((self.table[1] != IGNORE).sum())

    @property
    def content(self) -> bytes:
        """The bytes that tell this sample from others."""
        return self.table.tobytes() + b"".join(one.checksum.to_bytes(4) for one in self.pictures)

    def cut(self, length: int) -> "Sample":
        """Return the first `length` tokens, or an empty sample if that would cut an image."""
        is_whole = all(one.end <= length for one in self.pictures)
        return Sample(self.table[:, :length], self.pictures) if is_whole else Sample.of([])

    def parts(self) -> list["Sample"]:
        tables = np.split(self.table, np.flatnonzero(self.table[2] == 0)[1:], axis=1)
        return [Sample(table, self.pictures[number : number + 1]) for number, table in enumerate(tables)]


class Corpus:
    """Samples in a temporary file. Memory holds sixteen bytes for each."""

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])  # where each sample's table ends in the file, and then its pictures
        self._processing: ImageInputs | None = None
        self.tokens = self.rows_with_images = 0
        for sample in samples:
            pictures = [replace(one, processing=None) for one in sample.pictures]
            for data in sample.table.tobytes(), pickle.dumps(pictures) if pictures else b"":
                self._ends.append(self._ends[-1] + self._file.write(data))
            self._processing = sample.pictures[0].processing if pictures else self._processing
            self.tokens += len(sample)
            self.rows_with_images += bool(pictures)
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) // 2

    def __getitem__(self, index: int) -> Sample:
        start, middle, end = (self._ends[2 * index + part] for part in range(3))
        data = os.pread(self._file.fileno(), end - start, start)
        pictures = pickle.loads(data[middle - start :]) if middle < end else ()
        table = np.frombuffer(data[: middle - start], np.int32).reshape(3, -1)
        return Sample(table, tuple(replace(one, processing=self._processing) for one in pictures))

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def checksum(self) -> int:
        return reduce(lambda crc, sample: zlib.crc32(sample.content, crc), self, 0)

    def spread(self, tokens: int | None, most: int) -> list[int]:
        """Return evenly spaced indexes of at least one sample, at most `most`, with about `tokens` tokens."""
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
