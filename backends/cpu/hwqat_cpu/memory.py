"""The process's memory: its use, and keeping it from going back to the system between steps."""

import ctypes
import mmap
import os
import platform
from functools import cache
from pathlib import Path

import psutil

from hwqat.plugin import MemoryStats

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


@cache
def keep_freed_memory() -> None:
    """glibc unmaps a large tensor when it is freed, so each step would fault all its pages in again."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        if _addresses_are_free():
            _use_huge_pages(libc)


def _addresses_are_free() -> bool:
    """Whether memory that is reserved but never touched counts against no limit."""
    import resource  # which only Unix has

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    policy = Path("/proc/sys/vm/overcommit_memory")
    return set(limits) == {resource.RLIM_INFINITY} and policy.exists() and policy.read_text().strip() != "2"


def _use_huge_pages(libc: ctypes.CDLL) -> None:
    """A matmul's strides miss the TLB on small pages. The advice holds only for addresses that the heap has
    already, so it is stretched first."""
    libc.malloc.restype = ctypes.c_void_p
    size = psutil.virtual_memory().total // 2
    if start := libc.malloc(ctypes.c_size_t(size)):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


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
