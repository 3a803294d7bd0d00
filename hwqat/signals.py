"""Signals, and failures of the machine: how each ends a run, and what the user is told."""

import errno
import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hwqat.errors import RunError, Stopped, UserError

FULL_DISK = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    # Python takes signals in its main thread only.
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in signals}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def stopping_at_once() -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        raise Stopped(number)

    with _handling(stop):
        yield


@contextmanager
def stopping_later() -> Iterator[list[int]]:
    """Signals only join the list. Schedulers may send SIGTERM twice, but a second Ctrl-C means now."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise Stopped(number)
        received.append(number)

    with _handling(note):
        yield received


@contextmanager
def explaining(full_disk: Callable[[BaseException], str], way_on: Callable[[], str]) -> Iterator[None]:
    """Turn a full disk, exhausted memory or a lost rank into a `RunError` that says what to do."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        # Allocators, safetensors and gloo give these no types of their own.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if getattr(error, "errno", None) in FULL_DISK or re.search(
            "No space left|quota exceeded|File too large", cause
        ):
            raise RunError(full_disk(error)) from error
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", cause, re.I):
            raise RunError(
                f"The device ran out of memory: {cause}\nLower train.batch_size and raise train.grad_accum "
                "alike, set train.activation_checkpointing=true, or use more devices. --dry-run estimates "
                f"the memory needed. {way_on()}".strip()
            ) from error
        if re.search("gloo.*(Connection (closed|reset)|Broken pipe|Timed out)", cause):
            raise RunError(f"Another rank died, or cannot be reached: {cause}\n{way_on()}".strip()) from error
        raise
