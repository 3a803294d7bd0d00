"""Rounding prepared linear layers."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby

import torch
from torch import Tensor, nn

from hwqat.calibration.error_weights import ErrorWeights
from hwqat.calibration.gptq import Rounded, round_alone, round_rows, round_transposed
from hwqat.calibration.statistics import LayerStatistics
from hwqat.grids.grid import Grid
from hwqat.kernels.solver import Solver
from hwqat.layers.qat_linear import QatLinear


def round_together(
    layers: Sequence[QatLinear],
    gather: Callable[[Tensor], LayerStatistics],
    weights: Mapping[nn.Module, ErrorWeights],
    solver: Solver,
) -> list[Rounded]:
    """Round layers that read one input. `gather` returns the statistics of their matrices, joined as one."""
    joined = torch.cat([layer.matrix for layer in layers]) if layers[1:] else layers[0].matrix
    target, factor = gather(joined[None]).solve(max(one.kernels.grid.rounded_together for one in layers))
    del joined
    found, signed, start = list[Rounded](), not layers[0].positive_scales, 0
    for (grid, transposed, _), same in groupby(layers, _form):
        alike = list(same)
        bounds = list(accumulate((layer.out_features for layer in alike), initial=0))
        own, parts = target[:, start : start + bounds[-1]], list(map(slice, bounds, bounds[1:]))
        start += bounds[-1]
        if transposed:
            for layer, rows in zip(alike, parts, strict=True):
                outputs = (weights.get(layer) or ErrorWeights.even(layer.out_features)).outputs
                found.append(round_transposed(own[0, rows], factor, grid, signed, solver, outputs))
        else:
            moved, params = round_rows(own, factor, grid, signed, solver)
            found += [(moved[rows], params.rows(rows)) for rows in parts]
    return found


def _form(layer: QatLinear) -> tuple[Grid, bool, QatLinear | None]:
    """Return what layers must share to be rounded as one. No block of scales may reach into the next."""
    grid = layer.kernels.grid
    return (
        grid,
        layer.kernels.layout.groups_outputs,
        layer if layer.out_features % grid.rows_together else None,
    )


def round_by_weights(layer: QatLinear, solver: Solver) -> Rounded:
    """Round a layer whose inputs are unknown, with scales searched by its weights alone."""
    rows = layer.kernels.layout.to_rows(layer.weight).contiguous()
    even, signed = torch.ones_like(rows[0]), not layer.positive_scales
    return round_alone(rows, even, layer.kernels.grid, signed, solver)


def switch_on(layer: QatLinear, rounded: Rounded) -> None:
    layer.weight.copy_(layer.kernels.layout.from_rows(rounded[0]))
    layer.set_params("weight", rounded[1])
    layer.enabled = True
