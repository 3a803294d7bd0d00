"""GPTQ for grids whose codes stand for several weights. A group's scale is searched when its turn comes."""

import torch
from torch import Tensor

from hwqat.calibration.error_weights import normalize_weights
from hwqat.calibration.factor import Factor, in_order
from hwqat.grids.i_quants import VectorGrid
from hwqat.grids.residuals import WEIGHTS_A_LAUNCH, on_device
from hwqat.grids.tensors import QuantParams
from hwqat.grids.vector_codebook import RUN
from hwqat.kernels.solver import MOST_COLUMNS, Solver

CANDIDATES = 6
# They run from LOW times a group's typical scale to HIGH times that, or until its largest weight is in reach.
LOW, HIGH, REACH = 0.82, 1.35, 1.05
SEARCHED_AT_ONCE = 1 << 17  # weights, on a CPU


def round_groups(
    matrices: Tensor, factor: Factor, grid: VectorGrid, solver: Solver
) -> tuple[Tensor, QuantParams]:
    """Round (matrices, out, in) weights, and return their values below each other, with the scales."""
    size, (_, height, width) = grid.rounded_together, matrices.shape
    feed, inner_feed, importance = factor.by_groups(size, RUN)
    importance = importance / importance.mean((1, 2), keepdim=True)
    places = (factor.order[:, ::size] // size).unsqueeze(2).expand(-1, -1, height)
    bounds = _bounds(matrices, normalize_weights(factor.importance, 0), grid, solver)
    units, least = (part.gather(1, places) for part in bounds)
    values = in_order(matrices, factor.order).mT.contiguous()  # the targets, until they are rounded
    errors, scales = torch.empty_like(values), torch.empty_like(units)
    for start in range(0, width, MOST_COLUMNS):
        band = slice(start, start + MOST_COLUMNS)
        moved = torch.baddbmm(values[:, band], feed[:, band, :start], errors[:, :start])
        for group, x in enumerate(moved.split(size, 1), start // size):
            own, earlier = slice(group * size, (group + 1) * size), slice(start, group * size)
            x = torch.baddbmm(x, feed[:, own, earlier], errors[:, earlier])
            tried = _storable(_candidates(x, grid), units[:, group], least[:, group], grid)
            rounded, scales[:, group] = _best(
                x, importance[:, group], inner_feed[:, group], tried, grid, solver
            )
            torch.sub(values[:, own], rounded, out=errors[:, own])
            values[:, own] = rounded
    del errors, feed
    scales = torch.empty_like(scales).scatter_(1, places, scales).mT.flatten(0, 1).contiguous()
    return in_order(values.mT, factor.order.argsort(1)).flatten(0, 1), QuantParams(scales, scales)


def round_each_group(
    matrices: Tensor, importance: Tensor, grid: VectorGrid, solver: Solver
) -> tuple[Tensor, QuantParams]:
    """Round as `round_groups` does, under each matrix's row of `importance`, but pass no error on."""
    size, found = grid.rounded_together, []
    shares = importance.reshape(-1, size)
    for part in matrices.split(_rows_at_once(matrices), 1):
        x = part.mT.reshape(-1, size, part.shape[1])
        units, least = (one.flatten(0, 1) for one in _bounds(part, importance, grid, solver))
        values, scales = _best(
            x, shares, None, _storable(_candidates(x, grid), units, least, grid), grid, solver
        )
        found.append([one.view(len(part), -1, part.shape[1]).mT for one in (values, scales)])
    values, scales = (torch.cat(parts, 1).flatten(0, 1) for parts in zip(*found, strict=True))
    return values, QuantParams(scales, scales)


def _rows_at_once(matrices: Tensor) -> int:
    weights = SEARCHED_AT_ONCE if matrices.is_cpu else WEIGHTS_A_LAUNCH // CANDIDATES
    return max(16, weights // (len(matrices) * matrices.shape[2]))


def _bounds(matrices: Tensor, importance: Tensor, grid: VectorGrid, solver: Solver) -> tuple[Tensor, Tensor]:
    """Return each group's unit, and the least multiple that it may take, as (matrices, groups, out).

    A block's unit must be known before any of its groups is rounded. The group that needs the largest scale
    sets it, and has to take the greatest multiple, since that is how the scales give their unit back.
    """
    size, multiples, found = grid.rounded_together, grid.multiples, []
    for part in matrices.split(_rows_at_once(matrices), 1):
        x = part.mT.reshape(-1, size, part.shape[1])
        found.append(_best(x, importance.reshape(-1, size), None, _candidates(x, grid), grid, solver)[1])
    wanted = torch.cat(found, 1).view(len(matrices), -1, multiples.count, matrices.shape[1])
    largest, place = wanted.max(2, keepdim=True)
    least = torch.ones_like(wanted).scatter_(2, place, multiples.extreme)
    return multiples.units_under(largest).expand_as(wanted).flatten(1, 2), least.flatten(1, 2)


def _candidates(x: Tensor, grid: VectorGrid) -> Tensor:
    """Return (batch, candidates, count) scales for (batch, size, count) groups."""
    typical, reaching = grid.natural_scales(x, 1)
    low, high = LOW * typical, torch.maximum(HIGH * typical, REACH * reaching)
    shares = on_device(tuple(step / (CANDIDATES - 1) for step in range(CANDIDATES)), x.device)
    return torch.lerp(low.unsqueeze(1), high.unsqueeze(1), shares.unsqueeze(1)).clamp_(min=1e-20)


def _storable(scales: Tensor, units: Tensor, least: Tensor, grid: VectorGrid) -> Tensor:
    return torch.maximum(grid.multiples.of(scales, units.unsqueeze(1)), least.unsqueeze(1)).mul_(
        units.unsqueeze(1)
    )


def _best(
    x: Tensor, importance: Tensor, feed: Tensor | None, scales: Tensor, grid: VectorGrid, solver: Solver
) -> tuple[Tensor, Tensor]:
    """Round the groups under each candidate scale and codebook, and return the best values and scales."""
    given = (x.unsqueeze(2) / scales.unsqueeze(1)).flatten(2).contiguous(), importance.contiguous()
    feed = None if feed is None else feed.contiguous()
    codes, losses = solver.round_vectors(*given, feed, grid.codebooks[0])
    for codebook in grid.codebooks[1:]:
        others, other_losses = solver.round_vectors(*given, feed, codebook)
        codes = torch.where((other_losses < losses).unsqueeze(1), others, codes)
        losses = torch.minimum(losses, other_losses)
    best = (losses.view_as(scales) * scales.square()).min(1, keepdim=True).indices
    chosen = scales.gather(1, best)
    codes = codes.unflatten(2, scales.shape[1:]).gather(2, best.unsqueeze(1).expand(-1, x.shape[1], -1, -1))
    return codes.squeeze(2).mul_(chosen), chosen.squeeze(1)
