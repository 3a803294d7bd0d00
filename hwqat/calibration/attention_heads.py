"""Letting the rows of an attention head make up for each other's rounding errors.

A query is only ever multiplied by keys, which lie near a few directions, and so the other way round. An error
in one row of a head can therefore be undone by the others, as GPTQ does among a row's inputs.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn

from hwqat.grids.grid import Grid
from hwqat.grids.layout import WeightLayout
from hwqat.grids.tensors import QuantParams

DAMPING = 0.2  # of each row's energy, and of the median row's
LEAST_HEAD_SIZE = 8


def head_sizes(block: nn.Module, prefix: str, layers: Iterable[str]) -> dict[str, int]:
    """Return the head size of each layer that feeds heads. `layers` are names, in the order that they ran."""
    by_owner: dict[str, list[str]] = {}
    for name in layers:
        by_owner.setdefault(name.rpartition(".")[0], []).append(name)
    modules, found = dict(block.named_modules(prefix=prefix)), dict[str, int]()
    for owner, names in by_owner.items():
        size = getattr(modules[owner], "head_dim", None) or getattr(modules[owner], "head_size", None)
        if isinstance(size, int) and size >= LEAST_HEAD_SIZE:
            found |= dict.fromkeys(names[:-1], size)  # the last one reads the heads
    return found


def head_grams(grads: Tensor, size: int) -> Tensor:
    """Return the (heads, size, size) sums of products of (tokens, out) gradients.

    Each token counts by the root of its squares, as in `ErrorWeights.token_weights`.
    """
    lengths = torch.linalg.vector_norm(grads, dim=1, keepdim=True)
    by_head = torch.unflatten(grads * lengths.clamp_(min=1e-30).rsqrt_(), 1, (-1, size)).transpose(0, 1)
    return by_head.mT @ by_head


def rounds_by_heads(grid: Grid, layout: WeightLayout) -> bool:
    """Return whether a layer's outputs can be rounded in turns, which they cannot if they share scales."""
    return grid.rows_together == 1 and not layout.groups_outputs


def round_heads(
    matrix: Tensor, grams: Tensor, grid: Grid, round_rows: Callable[[Tensor], tuple[Tensor, QuantParams]]
) -> tuple[Tensor, QuantParams]:
    """Round an (out, in) weight in a few turns, each of which moves the rows that are left in every head.

    `grams` are on the host. `round_rows` takes (1, rows, in) weights, as `gptq.round_rows` does.
    """
    (heads, size, _), (order, damped) = grams.shape, _in_order(grams)
    places = order + size * torch.arange(heads).unsqueeze(1)
    turns = _turns(size)
    errors, found = matrix[places.to(matrix.device)], []  # the targets, until they are rounded
    for start, end in turns:
        target = errors[:, start:end]
        if start:
            feed = torch.linalg.solve(damped[:, start:, start:], damped[:, start:, :start])[:, : end - start]
            target = torch.baddbmm(target, feed.to(matrix), errors[:, :start])
        found.append(round_rows(target.flatten(0, 1)[None]))
        if end < size:
            errors[:, start:end] -= grid.encode(*found[-1]).dequantize(torch.float32).view_as(target)
    del errors, target
    back = torch.cat([places[:, start:end].flatten() for start, end in turns]).argsort().to(matrix.device)
    moved, params = zip(*found, strict=True)
    return torch.cat(moved)[back], QuantParams.join(params).rows(back)


def share_left(grams: Tensor) -> float:
    """Return the share of a layer's loss that `round_heads` leaves. The damping makes that cautious."""
    damped, left = _in_order(grams)[1], 0.0
    for start, end in _turns(grams.shape[1]):
        own, later = damped[:, start:end, start:end], damped[:, end:, start:end]
        undone = later * torch.linalg.solve(damped[:, end:, end:], later)
        left += float(own.diagonal(dim1=1, dim2=2).sum() - undone.sum())
    return left / float(damped.diagonal(dim1=1, dim2=2).sum())


def _turns(size: int) -> list[tuple[int, int]]:
    """Return the rows of each turn. More turns gain little, and each repeats GPTQ's launches."""
    return list(pairwise((0, size // 8, size // 2, size)))


def _in_order(grams: Tensor) -> tuple[Tensor, Tensor]:
    """Return each head's rows from the most important to the least, and its damped matrix in that order."""
    grams = grams.double()
    energies, order = grams.diagonal(dim1=1, dim2=2).sort(dim=1, descending=True, stable=True)
    ordered = grams[torch.arange(len(grams))[:, None, None], order.unsqueeze(2), order.unsqueeze(1)]
    median = energies[:, energies.shape[1] // 2, None]
    damping = DAMPING * (energies + median) / 2 + 1e-4 * energies[:, :1] + 1e-30
    return order, ordered + torch.diag_embed(damping)
