"""The batches that a run calibrates on."""

from math import ceil

import numpy as np
import torch

from hwqat.calibration.block_sequence import TOKENS_AT_ONCE, Inputs
from hwqat.data.batches import Batch
from hwqat.data.samples import Corpus
from hwqat.kernels.device import HOST

ROW_LENGTH = 256


def calibration_batches(data: Corpus, tokens: int, context_length: int | None) -> list[Inputs]:
    """Return batches without padding, of samples from all over the data.

    Texts are joined and cut into equal rows, and a sample with images is a batch of its own.
    """
    parts = [data[index] for index in data.spread(tokens, len(data))]
    alone = [Batch.of([one], HOST) for row in parts if row.pictures for one in row.parts()]
    batches: list[Inputs] = [{"input_ids": one.input_ids, **one.images} for one in alone]
    if texts := [row.table[0] for row in parts if not row.pictures]:
        stream = np.concatenate(texts)
        length = min(ROW_LENGTH, context_length or ROW_LENGTH, len(stream))
        count = min(len(stream) // length, ceil(tokens / length))
        ids = torch.from_numpy(stream[: count * length]).long().view(count, length)
        batches[:0] = [{"input_ids": some} for some in ids.split(max(1, TOKENS_AT_ONCE // length))]
    return batches
