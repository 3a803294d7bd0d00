"""The held-out rows that have an answer, on which a model's exact match is measured."""

from collections.abc import Collection, Iterable

import numpy as np

from hwqat.data.samples import IGNORE, Corpus, Sample

# A row is one draw, however long, so this takes more tokens than a perplexity does.
TIMES_EVAL_TOKENS = 3


def questions_in(rows: Iterable[Sample], ends: Collection[int], eval_tokens: int | None) -> Corpus:
    """Return the rows whose last answer is whole, which one of the `ends` shows, with only that learnt."""
    found = Corpus(filter(None, (_to_last_answer(row, ends) for row in rows)))
    if not (len(found) and eval_tokens):
        return found
    return Corpus(map(found.__getitem__, found.spread(TIMES_EVAL_TOKENS * eval_tokens, len(found))))


def _to_last_answer(row: Sample, ends: Collection[int]) -> Sample | None:
    ids, labels, _ = row.table
    end = int(np.flatnonzero(labels != IGNORE)[-1]) + 1
    start = int(np.flatnonzero(labels[:end] == IGNORE)[-1]) + 1
    if start == 1 or ids[end - 1] not in ends or any(one.end > start for one in row.pictures):
        return None  # it is plain text, or its answer was cut
    return Sample(
        Sample.of(ids[:end].tolist(), [IGNORE] * start + ids[start:end].tolist()).table, row.pictures
    )
