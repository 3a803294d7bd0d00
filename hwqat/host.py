"""What this process may use of the machine. A container or a batch job may allow far less than there is."""

import os
from collections.abc import Iterator
from contextlib import suppress
from math import ceil, inf
from pathlib import Path, PurePosixPath

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_limit() -> float:
    """Return the bytes above which the system stops the process, or infinity."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"  # of cgroup v2, and the last of v1
    limits = (size for group in _groups("memory") for name in names for size in _numbers(group / name))
    least = min(limits, default=inf)
    return least if least < psutil.virtual_memory().total else inf


def memory_bytes() -> int:
    """Return the machine's memory, or any lower limit."""
    return int(min(psutil.virtual_memory().total, memory_limit()))


def cpu_count() -> int:
    """Return how many CPUs the process can keep busy."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # v2 has both numbers in one file
        if len(share := [number for name in names for number in _numbers(group / name)]) == 2:
            counts.append(ceil(share[0] / share[1]))
    return min(counts)


def thread_count(wanted: int) -> int:
    """Return how many of the `wanted` threads to run. More than a CPU quota allows would only wait."""
    return wanted if "OMP_NUM_THREADS" in os.environ else min(wanted, cpu_count())


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of the process's cgroup and of those above it, whose limits all hold.

    A container may have its own group mounted as the root, and the others are then absent.
    """
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, path = CGROUPS / (controllers and controller), PurePosixPath(name.lstrip("/"))
                yield from (root / one for one in (path, *path.parents))


def _numbers(path: Path) -> list[int]:
    """Return a cgroup file's numbers. It has `max` or -1 where there is no limit."""
    with suppress(OSError):
        return [int(word) for word in path.read_text().split() if word.isdecimal()]
    return []
