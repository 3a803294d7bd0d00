"""Rounding prepared linear layers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby

import torch
from torch import Tensor, nn

from hwqat.calibration.attention_heads import round_heads, rounds_by_heads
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
    for (grid, transposed, _, head_size), same in groupby(layers, lambda one: _form(one, weights.get(one))):
        alike = list(same)
        bounds = list(accumulate((layer.out_features for layer in alike), initial=0))
        own, parts = target[:, start : start + bounds[-1]], list(map(slice, bounds, bounds[1:]))
        start += bounds[-1]
        if transposed:
            for layer, rows in zip(alike, parts, strict=True):
                outputs = (weights.get(layer) or ErrorWeights.even(layer.out_features)).outputs
                found.append(round_transposed(own[0, rows], factor, grid, signed, solver, outputs))
            continue
        by_gptq = partial(round_rows, factor=factor, grid=grid, signed=signed, solver=solver)
        if head_size:
            grams = [one for layer in alike if (one := weights[layer].attention_heads) is not None]
            moved, params = round_heads(own[0], torch.cat(grams), grid, by_gptq)
        else:
            moved, params = by_gptq(own)
        found += [(moved[rows], params.rows(rows)) for rows in parts]
    return found


def _form(layer: QatLinear, weights: ErrorWeights | None) -> tuple[Grid, bool, QatLinear | None, int]:
    """Return what layers must share to be rounded as one. No block of scales may reach into the next."""
    grid, layout = layer.kernels.grid, layer.kernels.layout
    heads = weights.attention_heads if weights and rounds_by_heads(grid, layout) else None
    return (
        grid,
        layout.groups_outputs,
        layer if layer.out_features % grid.rows_together else None,
        0 if heads is None else heads.shape[1],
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
