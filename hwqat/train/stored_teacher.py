"""`train.teacher_top_k`: a teacher's predictions on disk, so that training does without the teacher."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from hwqat.data.batches import Batch
from hwqat.data.samples import Sample
from hwqat.losses.top_k import TopK
from hwqat.models.prediction import LanguageModel


def bytes_a_token(count: int) -> int:
    return 4 * (2 * count + 1)


class StoredTeacher:
    """For each row, the likeliest tokens at each of its targets. Memory holds only where they are."""

    def __init__(self, count: int, vocabulary: int, folder: Path | None = None) -> None:
        """Store `count` tokens for each target, from within the student's `vocabulary`."""
        self._count, self._vocabulary = count, vocabulary
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: dict[bytes, int] = {}

    @torch.no_grad()
    def add(self, teacher: LanguageModel, row: Sample) -> None:
        """Store one row's prediction. It runs alone, so that it does not depend on where a run resumed."""
        if (key := _key(row)) in self._starts:
            return
        prediction = teacher.predict(Batch.of([row], teacher.context.device))
        self._starts[key] = self._file.tell()
        for chunk in prediction.chunks():
            found = TopK.of(prediction.logits(chunk)[:, : self._vocabulary], self._count)
            self._count = found.tokens.shape[1]
            table = torch.cat([found.tokens.cpu().int(), found.log_probs.cpu().view(torch.int32)], 1)
            self._file.write(table.numpy().tobytes())
        self._file.flush()

    def recall(self, rows: Sequence[Sample], device: torch.device) -> TopK:
        size, file = bytes_a_token(self._count), self._file.fileno()
        pieces = (os.pread(file, size * row.supervised, self._starts[_key(row)]) for row in rows)
        table = torch.from_numpy(np.frombuffer(bytearray().join(pieces), np.int32).reshape(-1, size // 4))
        tokens, log_probs = table[:, : self._count].long(), table[:, self._count :].view(torch.float32)
        return TopK(tokens.to(device), log_probs.to(device))


def _key(row: Sample) -> bytes:
    return hashlib.blake2b(row.content, digest_size=16).digest()
