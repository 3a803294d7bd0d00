"""The validation split, on which a run that imitates the float model chooses its best model."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from numpy.lib.stride_tricks import sliding_window_view

from hwqat.data.samples import IGNORE, Corpus, Sample
from hwqat.data.splits import VALIDATION_TOKENS, Splits
from hwqat.plan_log import PlanLog

SELF_LENGTH = 64  # many short rows are written sooner than a few long ones
ENOUGH_TOKENS = 128  # of the user's text, which says more about their use than the model's own does
PHRASE = 12  # tokens
COMPARED_TOKENS = 1 << 16


def with_validation(data: Splits, limit: int | None, log: PlanLog) -> Splits:
    """Fill the split from `data.eval`'s unscored rows, a tenth of `data.train`, or the model's own text."""
    wanted = min(limit or VALIDATION_TOKENS, VALIDATION_TOKENS)
    train, validation = data.train, list(data.unscored)
    sources = ["rows of data.eval that the report leaves out"] if validation else []
    if 2 * data.unscored.tokens < wanted and (taken := _unlike_the_rest(train, wanted)):
        validation += [part for index in taken for part in train[index].parts()]
        train = Corpus(sample for index, sample in enumerate(train) if index not in taken)
        sources.append(f"{len(taken):,} rows withheld from data.train")
    rows, length, found = 0, min(SELF_LENGTH, data.self_length), sum(map(len, validation))
    if found < min(wanted // 2, ENOUGH_TOKENS):
        rows = ceil((wanted - found) / length)
        sources.append("text that the float model writes")
    log.decide("ships", f"the model with the least KL on {' and '.join(sources)}")
    data = replace(data, train=train, validation=Corpus(validation))
    return replace(data, self_validation_rows=rows, self_validation_length=length)


def _unlike_the_rest(train: Corpus, tokens: int) -> dict[int, None]:
    """Return rows to withhold. One that repeats the others would flatter whatever was fitted to those."""
    if len(train) < 10:
        return {}
    taken = dict.fromkeys(train.spread(tokens, len(train) // 10))
    others = (train[index] for index in train.spread(COMPARED_TOKENS, len(train)) if index not in taken)
    seen = {phrase for sample in others for phrase in _phrases(sample)}

    def is_new(sample: Sample) -> bool:
        phrases = list(_phrases(sample))
        return sum(phrase in seen for phrase in phrases) < 0.9 * len(phrases)

    return {index: None for index in taken if is_new(train[index])}


def _phrases(sample: Sample) -> Iterator[bytes]:
    """Yield the sample's phrases that end in a learnt token."""
    ids, labels, _ = sample.table
    size = min(PHRASE, len(ids))
    images = sample.content[sample.table.nbytes :]
    return (one.tobytes() + images for one in sliding_window_view(ids, size)[labels[size - 1 :] != IGNORE])
