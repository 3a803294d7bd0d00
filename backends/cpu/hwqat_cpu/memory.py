"""The process's memory: its use, and keeping it from going back to the system between steps."""

import ctypes
import mmap
import os
import platform
from functools import cache
from pathlib import Path

import psutil

from hwqat.plugin import MemoryStats, host_memory_bytes

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
WORTH_RELEASING = 1 << 25

_after_release = 0


@cache
def keep_freed_memory() -> None:
    """Keep glibc from unmapping large freed tensors, or each step would fault their pages in again."""
    if libc := _glibc():
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        _use_huge_pages(libc)


def return_large_tensors() -> None:
    """Make glibc unmap large tensors. On ranks, each gathered block's gap would undo what sharding saves."""
    if libc := _glibc():
        libc.mallopt(M_MMAP_THRESHOLD, 4_000_000)
        libc.mallopt(M_TRIM_THRESHOLD, 100_000_000)


def release(keep: int = 0) -> None:
    """Trim the heap. Small tensors that live on split the gaps that large ones leave, so it only grows."""
    global _after_release
    if (libc := _glibc()) and _status("RssAnon") > max(keep, _after_release + WORTH_RELEASING):
        libc.malloc_trim(0)
        if keep_freed_memory.cache_info().currsize:
            _use_huge_pages(libc)
        _after_release = _status("RssAnon")


@cache
def _glibc() -> ctypes.CDLL | None:
    """Return the C library if it is glibc, unless the user has set its allocator up."""
    is_ours = platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ
    return ctypes.CDLL(None) if is_ours else None


def _addresses_are_free() -> bool:
    """Return whether memory that is reserved but never touched counts against no limit."""
    import resource  # which only Unix has

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    policy = Path("/proc/sys/vm/overcommit_memory")
    return set(limits) == {resource.RLIM_INFINITY} and policy.exists() and policy.read_text().strip() != "2"


def _use_huge_pages(libc: ctypes.CDLL) -> None:
    """Ask for huge pages, since a matmul's strides miss the TLB on small ones. The advice holds only for
    addresses that the heap has already, so it is stretched first."""
    libc.malloc.restype = ctypes.c_void_p
    size = psutil.virtual_memory().total // 2
    if _addresses_are_free() and (start := libc.malloc(ctypes.c_size_t(size))):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def stats() -> MemoryStats:
    """Return the resident memory, whose peak only Linux tells."""
    total = host_memory_bytes()
    if platform.system() != "Linux":
        return MemoryStats(allocated=psutil.Process().memory_info().rss, total=total)
    return MemoryStats(allocated=_status("VmRSS"), peak_allocated=_status("VmHWM"), total=total)


def _status(name: str) -> int:
    with open("/proc/self/status", "rb", buffering=0) as file:
        field = file.read().partition(f"\n{name}:".encode())[2]
    return int(field.split(maxsplit=1)[0]) * 1024 if field else 0


def reset_peak() -> None:
    if platform.system() == "Linux":
        Path("/proc/self/clear_refs").write_text("5")  # see proc(5)
