"""The kernels of `solver.c`."""

from functools import cache

import torch
from torch import Tensor

from hwqat_cpu.library import Library, require

Levels = tuple[float, ...]


def residual_sums(
    library: Library,
    groups: Tensor,
    importance: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    levels: Levels,
    fit: bool,
) -> Tensor:
    rows, across, size = groups.shape
    require_fp32(groups.shape, groups)
    require_fp32((len(importance), across, size), importance)
    require_fp32((len(scales), rows, across), scales, zeros)
    require(rows % len(importance) == 0, "matrices of one height")
    sums = scales.new_empty(5 if fit else 1, *scales.shape)
    sizes = rows * across, across, rows // len(importance), size, len(scales)
    library.call("residual_sums", groups, importance, scales, zeros, sums, *sizes, fit, *_table(levels))
    return sums


def round_columns(
    library: Library,
    target: Tensor,
    moved: Tensor,
    feed: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    levels: Levels,
) -> Tensor:
    require_fp32(target.shape, target, moved, scales, zeros)
    require_fp32((*target.shape[:2], target.shape[1]), feed)
    errors = torch.empty_like(target)
    library.call("round_columns", target, moved, feed, scales, zeros, errors, *target.shape, *_table(levels))
    return errors


@cache
def _table(levels: Levels) -> tuple[Tensor, Tensor | None, int]:
    """Return the fields of the C's `levels`."""
    values = torch.tensor(levels, dtype=torch.float32, device="cpu")
    are_consecutive = levels == tuple(range(int(levels[0]), int(levels[-1]) + 1))
    return values, None if are_consecutive else (values[1:] + values[:-1]) / 2, len(levels)


def require_fp32(shape: tuple[int, ...], *tensors: Tensor | None) -> None:
    require(
        all(x is None or (x.shape, x.dtype) == (shape, torch.float32) for x in tensors), f"fp32 of {shape}"
    )
