"""Whether a model gives fewer right answers than its source, beyond what chance would explain."""

from collections.abc import Iterable

from hwqat.output.report import Change

STANDARD_ERRORS = 1.645  # chance makes such a fall in one run of twenty
LARGE = 0.1  # of the source's score


def has_fallen(change: Change) -> bool:
    return change.before - change.after > STANDARD_ERRORS * change.error


def may_have_fallen(change: Change) -> bool:
    """Return whether it fell, or is lower by so much that too few rows are no reason to overlook it."""
    return has_fallen(change) or change.after < (1 - LARGE) * change.before


def in_words(change: Change) -> str:
    return f"The {change.name} fell from {change.before:.0%} to {change.after:.0%}"


def falls(changes: Iterable[Change]) -> list[str]:
    """Return a warning for each score that has fallen."""
    return [
        f"{in_words(one)}, which is beyond noise. Do not ship this model."
        for one in filter(has_fallen, changes)
    ]
