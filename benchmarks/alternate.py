"""Timing several sides in turn. Each lives in a process of its own, so its peak memory is its own."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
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
    return alternate_tasks(sides, 1, rounds, device)[0]


def alternate_tasks(
    sides: Mapping[str, Side], tasks: int, rounds: int, device: str
) -> list[dict[str, Timing]]:
    """Of sides that do several tasks in turn: round n is task `n % tasks`. The timings of each task."""
    context = multiprocessing.get_context("spawn")
    pipes, workers = {}, []
    seen: dict[str, list[tuple[float, int | None]]] = {name: [] for name in sides}
    try:
        for name, side in sides.items():  # one at a time, or their threads would fight over the cores
            pipes[name], theirs = context.Pipe()
            workers.append(context.Process(target=_serve, args=(side, device, theirs)))
            workers[-1].start()
            theirs.close()
            pipes[name].recv()
        for number in range((rounds + 1) * tasks):
            for name, pipe in pipes.items():
                pipe.send(number)
                seen[name].append(pipe.recv())
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    for name, rows in seen.items():
        print(f"{name}: {' '.join(f'{seconds:.2f}' for seconds, _ in rows)}", file=sys.stderr)
    return [
        {
            name: Timing(statistics.median(seconds for seconds, _ in rows[task::tasks][1:]), rows[-1][1])
            for name, rows in seen.items()
        }
        for task in range(tasks)
    ]


def device_name(device: str) -> str:
    backend = select(device)
    return f"{backend.name}: {backend.probe.devices[backend.index]}"


def print_table(
    timings: Mapping[str, Timing],
    against: Sequence[str],
    device: str,
    more: Mapping[str, Mapping[str, str]] | None = None,
) -> None:
    """`more` has further columns, each with a cell for every side."""
    columns = {"seconds": {name: f"{timing.seconds:.2f}" for name, timing in timings.items()}}
    for peer in against:
        ratios = {name: f"{timings[peer].seconds / timing.seconds:.2f}" for name, timing in timings.items()}
        columns[f"speed against {peer}"] = ratios
    columns["peak GB"] = {
        name: f"{timing.peak_bytes / 1e9:.2f}" if timing.peak_bytes else "unknown"
        for name, timing in timings.items()
    }
    columns |= {title: dict(cells) for title, cells in (more or {}).items()}
    print(f"{device_name(device)}\n\n| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name in timings:
        print(f"| {name} | {' | '.join(cells[name] for cells in columns.values())} |")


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
