"""What rounding to a table of levels leaves over. Solver kernels must match these definitions."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Levels = tuple[float, ...]
"""The values that a grid's codes stand for, in rising order."""
ResidualSums = Callable[[Tensor, Tensor, Tensor, Tensor | None, Levels, bool], Tensor]

WEIGHTS_IN_CACHE = 1 << 18  # which a CPU rounds at once
WEIGHTS_A_LAUNCH = 1 << 26  # and an accelerator, where each operator has a fixed cost


@cache
def are_consecutive(levels: Levels) -> bool:
    """Return whether the levels are all the integers from the first to the last."""
    return levels == tuple(range(int(levels[0]), int(levels[-1]) + 1))


def nearest_level(x: Tensor, levels: Levels) -> Tensor:
    """Return the nearest levels. A tie goes to the even one if they are consecutive, or else to the lower."""
    if are_consecutive(levels):
        return x.round().clamp_(levels[0], levels[-1])
    return on_device(levels, x.device).index_select(0, nearest_places(x, levels).flatten()).view(x.shape)


def nearest_places(x: Tensor, levels: Levels) -> Tensor:
    """Return the ranks of the nearest levels. A tie goes to the lower."""
    table = on_device(levels, x.device)
    return torch.searchsorted((table[1:] + table[:-1]) / 2, x.contiguous())


@cache
def on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return the values as fp32, uploaded only once, since an upload waits for the device."""
    return torch.tensor(values, dtype=torch.float32, device=device)


def residual_sums(
    groups: Tensor, importance: Tensor, scales: Tensor, zeros: Tensor | None, levels: Levels, fit: bool
) -> Tensor:
    """Return each group's weighted sums under each candidate scale, as (1 or 5, candidates, rows, groups).

    `groups` are (rows, groups, size), from matrices of one height that lie below each other. `importance` is
    (matrices, groups, size), and `scales` and any `zeros` are (candidates, rows, groups). With
    `u = weight * (1 / scale) + zero`, a code `c` is the level nearest to `u`, and its residual is
    `r = u - c`. The first sum is of `r * r`. With `fit`, those of `r * c`, `c * c`, `r` and `c` follow.
    """
    count = max(1, (WEIGHTS_IN_CACHE if groups.is_cpu else WEIGHTS_A_LAUNCH) // max(1, groups.numel()))
    by_matrix, shares = groups.unflatten(0, (len(importance), -1)), importance.unsqueeze(1)
    shape, found = (-1, *by_matrix.shape[:-1], 1), []
    for some in (slice(start, start + count) for start in range(0, len(scales), count)):
        units = by_matrix * scales[some].reciprocal().view(shape)
        if zeros is not None:
            units += zeros[some].view(shape)
        codes = nearest_level(units, levels)
        residuals = units.sub_(codes)
        weighted = residuals * shares
        sums = [residuals.mul_(weighted).sum(-1)]
        if fit:
            plain, product = weighted.sum(-1), weighted.mul_(codes).sum(-1)
            weighted = torch.mul(codes, shares, out=weighted)
            sums += [product, codes.mul_(weighted).sum(-1), plain, weighted.sum(-1)]
        found.append(torch.stack(sums))
    return torch.cat(found, 1).flatten(2, 3)
