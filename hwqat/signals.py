"""How SIGINT, SIGTERM and SIGHUP end a run."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hwqat.errors import Stopped, UserError


def check_system() -> None:
    """Refuse Windows, which lacks the signals and the mapped files without a name that a run relies on."""
    if not hasattr(signal, "SIGHUP"):
        raise UserError("hwqat runs on Linux and macOS. On Windows, run it inside WSL: wsl --install")


def stopping_signals() -> list[signal.Signals]:
    """Return the signals that stop a run. Under nohup it outlives its terminal."""
    check_system()
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


@contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    # Python takes signals in its main thread only.
    signals = stopping_signals() if threading.current_thread() is threading.main_thread() else []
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
    """Collect signals in a list. Schedulers may send SIGTERM twice, but a second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise Stopped(number)
        received.append(number)

    with _handling(note):
        yield received
