"""The process's memory: its use, and keeping it from going back to the system between steps."""

import ctypes
import os
import platform
from pathlib import Path

import psutil

from hwqat.plugin import MemoryStats

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """glibc unmaps a large tensor when it is freed, so each step would fault all its pages in again."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def stats() -> MemoryStats:
    """Resident memory, whose peak only Linux tells."""
    total = psutil.virtual_memory().total
    if platform.system() != "Linux":
        return MemoryStats(allocated=psutil.Process().memory_info().rss, total=total)
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    now, peak = (int(fields[name].split()[0]) * 1024 for name in ("VmRSS", "VmHWM"))
    return MemoryStats(allocated=now, peak_allocated=peak, total=total)


def reset_peak() -> None:
    if platform.system() == "Linux":
        Path("/proc/self/clear_refs").write_text("5")  # see proc(5)
