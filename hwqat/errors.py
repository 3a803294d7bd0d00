"""The failures that hwqat reports as a message, without a traceback."""

import errno
import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches


class UserError(Exception):
    """The config, data, model or device needs mending. The command exits with status 2."""


class OnlyConfig(UserError):
    """The model's folder has only its config. A dry run still gives the plan as far as that goes."""


class RunError(Exception):
    """A run that was set up correctly failed. The command exits with status 1."""


class Stopped(KeyboardInterrupt):
    """A signal ended the run. The command exits with status 128 + `signal`."""

    def __init__(self, signal: int, message: str = "Stopped.") -> None:
        super().__init__(message)
        self.signal = signal


def is_full_disk(error: BaseException) -> bool:
    # safetensors, torch and NumPy give this no type of its own, and nor do the allocators the next.
    return any(
        getattr(one, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        or re.search(r"No space left|quota exceeded|File too large|^\d+ requested and \d+ written", str(one))
        for one in _causes(error)
    )


def is_out_of_memory(error: BaseException) -> bool:
    words = "out of memory|(can't|cannot) allocate memory|bad_alloc"
    return any(isinstance(one, MemoryError) or re.search(words, str(one), re.I) for one in _causes(error))


def is_machine_failure(error: BaseException) -> bool:
    """Return whether the disk or memory ran out. Code that blames the user's input must let these pass."""
    return is_full_disk(error) or is_out_of_memory(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its causes, since libraries wrap the system's errors in their own."""
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to `word`, or else all of them."""
    names = sorted(choices)
    nearest = get_close_matches(word, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def first_few(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (", ..." if len(names) > limit else "")
