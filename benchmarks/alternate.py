"""Timing several sides in turn. Each lives in a process of its own, so its peak memory is its own."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection

from hwqat.backend.discovery import select

Side = Callable[[], Callable[[int], object]]
"""Sets itself up, and returns a function that does round n."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The median round, after the first."""
    peak_bytes: int | None


def alternate(sides: Mapping[str, Side], rounds: int, device: str) -> dict[str, Timing]:
    context = multiprocessing.get_context("spawn")
    pipes, workers = {}, []
    for name, side in sides.items():
        pipes[name], theirs = context.Pipe()
        workers.append(context.Process(target=_serve, args=(side, device, theirs)))
        workers[-1].start()
        theirs.close()
    seen: dict[str, list[tuple[float, int | None]]] = {name: [] for name in sides}
    try:
        for pipe in pipes.values():
            pipe.recv()
        for number in range(rounds + 1):
            for name, pipe in pipes.items():
                pipe.send(number)
                seen[name].append(pipe.recv())
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    return {
        name: Timing(statistics.median(seconds for seconds, _ in rows[1:]), rows[-1][1])
        for name, rows in seen.items()
    }


def print_table(timings: Mapping[str, Timing], against: str, device: str) -> None:
    backend = select(device)
    print(f"{backend.name}: {backend.probe.devices[backend.index]}\n")
    print(f"| | seconds | speed against {against} | peak GB |\n|---|---|---|---|")
    for name, timing in timings.items():
        peak = f"{timing.peak_bytes / 1e9:.2f}" if timing.peak_bytes else "unknown"
        print(f"| {name} | {timing.seconds:.2f} | {timings[against].seconds / timing.seconds:.2f} | {peak} |")


def _serve(side: Side, device: str, pipe: Connection) -> None:
    backend = select(device)
    work = side()
    backend.reset_peak_memory()
    pipe.send(None)
    while True:
        number = pipe.recv()
        started = time.perf_counter()
        work(number)
        backend.synchronize()
        pipe.send((time.perf_counter() - started, backend.memory_stats().peak_allocated))
