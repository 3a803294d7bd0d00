"""Rounding weights so that their output, not their values, stays close: GPTQ, with searched scales."""

from collections.abc import Callable

import torch
from torch import Tensor

from hwqat.calibration.error_weights import normalize_weights
from hwqat.calibration.factor import Factor, in_order
from hwqat.calibration.vector_gptq import round_each_group, round_groups
from hwqat.grids.grid import Grid
from hwqat.grids.i_quants import VectorGrid
from hwqat.grids.tensors import QuantParams
from hwqat.kernels.solver import MOST_COLUMNS, Solver

SEARCHED_AT_ONCE = 8
TURNS_A_PANEL = 8  # of the kernel. They share the launches that gather their scales and store their errors

Rounded = tuple[Tensor, QuantParams]
"""Each weight as it stood when it was rounded, which gives its code, and the scales."""


def round_rows(matrices: Tensor, factor: Factor, grid: Grid, signed: bool, solver: Solver) -> Rounded:
    """Round fp32 (matrices, out, in) weights, and return them below each other. `signed`: scales may be < 0.

    Rows do not depend on each other, so a matrix may be part of a layer, or several that read one input.
    """
    if isinstance(grid, VectorGrid):
        return round_groups(matrices, factor, grid, solver)
    count, height, width = matrices.shape
    importance = normalize_weights(factor.importance, 0)
    params = grid.search(matrices.flatten(0, 1), importance, signed, solver.residual_sums)
    groups = params.scales.shape[1]
    parts = [params.scales] if params.zero_points is None else [params.scales, params.zero_points]
    by_group = torch.stack([part.view(count, height, groups).mT for part in parts]).flatten(1, 2)
    places = factor.order // (width // groups) + groups * torch.arange(count, device=matrices.device)[:, None]

    panels = (by_group[:, some] for some in places.split(TURNS_A_PANEL * MOST_COLUMNS, 1))
    turns = (turn for panel in panels for turn in panel.split(MOST_COLUMNS, 2))

    def params_of(_: Tensor) -> tuple[Tensor, Tensor | None]:
        scales, *zeros = (part.contiguous() for part in next(turns))
        return scales, next(iter(zeros), None)

    return _compensate(matrices, factor, grid, solver, params_of, MOST_COLUMNS).flatten(0, 1), params


def round_alone(rows: Tensor, importance: Tensor, grid: Grid, signed: bool, solver: Solver) -> Rounded:
    """Round a weight with searched scales, but pass no error on. `importance` is as for `Grid.search`."""
    if isinstance(grid, VectorGrid):
        importance = importance.view(-1, rows.shape[1])
        return round_each_group(rows.unflatten(0, (len(importance), -1)), importance, grid, solver)
    return rows, grid.search(rows, importance, signed, solver.residual_sums)


def round_transposed(
    matrix: Tensor, factor: Factor, grid: Grid, signed: bool, solver: Solver, outputs: Tensor
) -> Rounded:
    """Round an (out, in) weight into an (in, out) one, whose groups run along the weighted `outputs`."""
    importance, found = normalize_weights(outputs).to(matrix.device), []

    def search(moved: Tensor) -> tuple[Tensor, Tensor | None]:
        """Search these inputs' own scales, now that the earlier errors have moved their weights."""
        found.append(grid.search(moved[0], importance, signed, solver.residual_sums))
        each = found[-1].map(lambda part: part.repeat_interleave(len(matrix) // part.shape[1], dim=1)[None])
        return each.scales, each.zero_points

    moved = _compensate(matrix[None], factor, grid, solver, search, SEARCHED_AT_ONCE)
    return moved[0].T.contiguous(), QuantParams.join(found).rows(factor.order[0].argsort())


def _compensate(
    matrices: Tensor,
    factor: Factor,
    grid: Grid,
    solver: Solver,
    params_of: Callable[[Tensor], tuple[Tensor, Tensor | None]],
    at_once: int,
) -> Tensor:
    """Round the weights input by input, and return them as each error moved the later inputs.

    `params_of` gets the (matrices, inputs, out) weights of the next inputs in the factor's order, as they
    stand. It returns a scale and any zero point for each.
    """
    ordered = in_order(matrices, factor.order).mT.contiguous()
    errors, feed, levels = ordered.clone(), factor.feed, grid.levels  # the targets, until they are rounded
    feeds, width = iter(factor.feeds_within(at_once)), ordered.shape[1]
    for start in range(0, width, TURNS_A_PANEL * at_once):
        end, found = min(width, start + TURNS_A_PANEL * at_once), []
        if start:
            ordered[:, start:end].baddbmm_(feed[:, start:end, :start], errors[:, :start])
        for first in range(start, end, at_once):
            inputs, later = slice(first, first + at_once), slice(first + at_once, end)
            target, moved = errors[:, inputs].contiguous(), (own := ordered[:, inputs]).contiguous()
            found.append(solver.round_columns(target, moved, next(feeds), *params_of(moved), levels))
            if moved is not own:
                own.copy_(moved)
            if later.start < end:
                ordered[:, later].baddbmm_(feed[:, later, inputs], found[-1])
        torch.cat(found, 1, out=errors[:, start:end])
    del errors, target, found
    return in_order(ordered.mT, factor.order.argsort(1)).contiguous()
