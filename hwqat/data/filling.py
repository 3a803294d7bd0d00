"""Filling up scarce or narrow data with the float model's own text.

What is fitted to a few phrases is worse on all other text, and a score on those phrases would not show it.
"""

from dataclasses import replace
from math import ceil

from numpy.lib.stride_tricks import sliding_window_view

from hwqat.data.samples import Corpus
from hwqat.data.splits import SELF_EVAL_TOKENS, Splits
from hwqat.plan_log import PlanLog

PHRASE = 8  # tokens; in prose, nearly every such phrase is new


def with_enough_calibration(data: Splits, tokens: int, least: int, log: PlanLog) -> Splits:
    """Return the data, filled up to `tokens` for calibration if those hold fewer than `least` phrases."""
    if data.self_rows or _is_varied(data.train, tokens, min(least, tokens // 2)):
        return data
    own = Corpus(map(data.train.__getitem__, data.train.spread(tokens // 2, len(data.train))))
    rows = ceil(max(tokens - own.tokens, tokens / 2) / data.self_length)
    log.decide(
        "calibration", f"{len(own):,} rows of data.train, which is scarce or narrow, and {rows:,} of self"
    )
    return replace(data, own_calibration=own, self_calibration_rows=rows)


def with_enough_held_out(data: Splits, limit: int | None, log: PlanLog) -> Splits:
    tokens = limit or SELF_EVAL_TOKENS
    if data.self_eval_rows or _is_varied(data.held_out, tokens, tokens // 2):
        return data
    rows, description = (
        ceil(tokens / data.self_length),
        f"{data.description}, and text that the float model wrote",
    )
    log.decide("held out", f"{len(data.held_out) + rows:,} rows: {description}")
    return replace(data, self_eval_rows=rows, description=description)


def _is_varied(rows: Corpus, tokens: int, least: int) -> bool:
    """Return whether so many tokens of the rows hold at least so many different phrases."""
    read = (rows[index].table[0] for index in rows.spread(tokens, len(rows)))
    phrases = {one.tobytes() for ids in read for one in sliding_window_view(ids, min(PHRASE, len(ids)))}
    return bool(rows.rows_with_images) or len(phrases) >= least
