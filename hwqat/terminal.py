"""Progress and notes, which go to stderr so that stdout holds only results."""

import logging
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from datetime import timedelta
from typing import Any

from hwqat.distributed.world import is_lead

# rich draws from Python's generator as it is imported, and the user may have seeded that.
_state = random.getstate()
from rich.console import Console  # noqa: E402
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn  # noqa: E402

random.setstate(_state)

SECONDS_BETWEEN_LINES = 15


class IgnoringBrokenPipe:
    """A stream that drops what it cannot write, as when its terminal or the reader of its pipe has gone."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt("write", text)
        return len(text)

    def flush(self) -> None:
        self._attempt("flush")

    def _attempt(self, method: str, *arguments: str) -> None:
        if self._stream is None:  # the process started without it
            return
        try:
            getattr(self._stream, method)(*arguments)
        except OSError:
            # Python flushes the stream once more as it exits, and would then end with status 120.
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def ignoring_broken_stderr() -> redirect_stderr[Any]:
    """Return a context in which no line of progress or warning ends the work, whoever prints it."""
    return redirect_stderr(IgnoringBrokenPipe(sys.stderr))


def say(line: str) -> None:
    if is_lead():
        print(line, file=IgnoringBrokenPipe(sys.stderr), flush=True)


def hush_imports() -> None:
    """Silence torchao's warnings of CUDA libraries and deprecations, as transformers imports it."""
    noise = {"torchao": "Failed to load", "torch.utils._pytree": "is an Enum subclass"}
    for name, words in noise.items():
        logging.getLogger(name).addFilter(lambda record, words=words: words not in record.getMessage())  # type: ignore[misc]


@contextmanager
def progress(title: str, total: int, first: int = 0) -> Iterator[Callable[[str], None]]:
    """Show a bar, or in a log file a line now and then. Call the result with a status after each unit."""
    console = Console(stderr=True, quiet=not is_lead())
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    started = printed = time.monotonic()
    done = first
    with Progress(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=first)

        def advance(status: str) -> None:
            nonlocal done, printed, started
            done += 1
            now = time.monotonic()
            if timed := done - first - 1:
                left = timedelta(seconds=round((now - started) / timed * (total - done)))
                status = f"{status}  {left} left".strip()
            else:  # the first unit also loads and compiles, so it says nothing of the others
                started = now
            bar.update(task, completed=done, description=status)
            if not console.is_terminal and (done == total or now - printed > SECONDS_BETWEEN_LINES):
                printed = now
                say(f"{title} {done}/{total}  {status}".strip())

        yield advance
