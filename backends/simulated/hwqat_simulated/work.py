"""Counting what a piece of code asks of the simulated device: launches, waits and uploads."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from mmap import ACCESS_COPY, mmap
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

ALLOCATIONS = "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"
INDEXING = "index", "index_put_", "_index_put_impl_"
READ_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class Work:
    """Counts by the name of the operator or kernel. `total()` sums each."""

    skip_above: float
    launches: Counter[str] = field(default_factory=Counter)
    """Triton kernels, vendors' kernels, and aten operators that are neither views nor bare allocations."""
    waits: Counter[str] = field(default_factory=Counter)
    """Values that the host reads: `item`, `tolist`, copies, and shapes that depend on data."""
    uploads: Counter[str] = field(default_factory=Counter)
    """Copies from the host."""


_open: list[Work] = []


@contextmanager
def counting(skip_above: float = inf) -> Iterator[Work]:
    """Count the work inside this block.

    A launch on a tensor of more than `skip_above` elements is counted but not run. It returns zeros, which
    take no memory, and changes nothing in place. That makes counting cheap at a large model's true sizes.
    Keep it above the size of any table that the code caches, such as 2^12.
    """
    _open.append(work := Work(skip_above))
    try:
        yield work
    finally:
        _open.pop()


def record(kind: Literal["launches", "waits", "uploads"], name: str) -> None:
    for work in _open:
        getattr(work, kind)[name] += 1


def is_skipped(*arguments: object) -> bool:
    """Return whether a launch on these arguments is only to be counted."""
    sizes = (x.numel() for x in tree_leaves(arguments) if isinstance(x, Tensor)) if _open else ()
    return any(size > _open[-1].skip_above for size in sizes)


def record_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Count a call of an aten operator, and return whether to skip its arithmetic."""
    if not _open or (name := operator.overloadpacket.__name__) in ALLOCATIONS or operator.is_view:
        return False
    if name in INDEXING:  # a mask has to be turned into indices first
        waits = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        waits = bool(READ_BACK.intersection(operator.tags)) and kwargs.get("output_size") is None
    if waits:
        record("waits", name)
    if name != "_local_scalar_dense":
        record("launches", name)
    return not waits and is_skipped(args, kwargs)


def without_arithmetic(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return zeros in the shapes of an operator's results, or the arguments that it would have changed."""
    given: dict[int, Tensor] = {}

    def outline(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return torch.device("meta") if isinstance(x, torch.device) else x
        given[id(blank := torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"))] = x
        return blank

    def filled(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if id(x) in given:
            return given[id(x)].resize_(x.shape) if given[id(x)].shape != x.shape else given[id(x)]
        # Fresh pages read as zeros, and take no memory until they are written.
        pages = mmap(-1, max(x.itemsize, x.untyped_storage().nbytes()), access=ACCESS_COPY)
        return torch.frombuffer(pages, dtype=x.dtype).as_strided(x.shape, x.stride())

    blank_args, blank_kwargs = tree_map(outline, (args, kwargs))
    return tree_map(filled, operator(*blank_args, **blank_kwargs))
