"""The failures that hwqat reports as a message, without a traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class UserError(Exception):
    """The config, data, model or device needs mending. The command exits with status 2."""


class OnlyConfig(UserError):
    """The model's folder has only its config. A dry run still gives the plan as far as that goes."""


class RunError(Exception):
    """A run that was set up correctly failed. The command exits with status 1."""


class Stopped(KeyboardInterrupt):
    """SIGINT or SIGTERM ended the run. The command exits with status 128 + `signal`."""

    def __init__(self, signal: int, message: str = "Stopped.") -> None:
        super().__init__(message)
        self.signal = signal


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or else all of them."""
    names = sorted(choices)
    nearest = get_close_matches(word, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def first_few(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (", ..." if len(names) > limit else "")
