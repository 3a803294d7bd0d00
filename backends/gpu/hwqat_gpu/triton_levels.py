"""Rounding to any grid's levels inside a Triton kernel: by arithmetic, or through a table."""

# Triton reads a kernel's annotations as its own types, and its decorator has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from hwqat_gpu.triton_kernel import clamp

Levels = tuple[float, ...]


@triton.jit
def nearest_level(x, table, low, high, TABLE_BITS: tl.constexpr):
    """Return the nearest levels. A tie goes to the even one, or in a table to the lower."""
    if TABLE_BITS == 0:
        level = (clamp(x, low, high) + 12582912.0) - 12582912.0  # adding 1.5 * 2^23 rounds ties to even
    else:
        place = table + tl.full(x.shape, 0, tl.int32)
        for bit in tl.static_range(TABLE_BITS - 1, -1, -1):
            border = tl.load(place + ((1 << TABLE_BITS) + (1 << bit) - 1))
            place += tl.where(border < x, 1 << bit, 0)
        level = tl.load(place)
    return level


@cache
def level_arguments(levels: Levels, device: torch.device) -> dict[str, Any]:
    """Return the arguments of `nearest_level`. Consecutive integers need no table.

    The table has a row of levels, and a row of the borders above them. Both are padded with infinity.
    """
    ends = {"low": float(levels[0]), "high": float(levels[-1])}
    if levels == tuple(range(int(levels[0]), int(levels[-1]) + 1)):
        return {"table": None, **ends, "TABLE_BITS": 0}
    bits = max(1, (len(levels) - 1).bit_length())
    padded = torch.tensor(
        [*levels, *[torch.inf] * (2**bits + 1 - len(levels))], dtype=torch.float32, device="cpu"
    )
    table = torch.stack([padded[:-1], (padded[1:] + padded[:-1]) / 2])
    return {"table": table.to(device), **ends, "TABLE_BITS": bits}
