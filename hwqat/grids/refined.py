"""A finer search for scales and offsets: least squares first, and then the best that the format can store."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hwqat.grids.grid import MIN_SCALE, Grid, away_from_zero, stacks
from hwqat.grids.tensors import QuantParams


def fitted_scales(grid: Grid, groups: Tensor, importance: Tensor, starts: Iterable[Tensor]) -> Tensor:
    """Return the best least-squares scales, not yet storable, for the codes that any of the `starts` give."""
    best, most = torch.full_like(groups[..., 0], MIN_SCALE), torch.zeros_like(groups[..., 0])
    for start in stacks(starts, groups):
        codes = grid.nearest(groups * away_from_zero(start).reciprocal().unsqueeze(-1))
        weighted = codes * importance
        product, square = (weighted * groups).sum(-1), weighted.mul_(codes).sum(-1).clamp_(min=1e-30)
        for explained, scales in zip(product.square() / square, product / square, strict=True):
            best, most = torch.where(explained > most, scales, best), torch.maximum(explained, most)
    return best


def fitted_lines(
    grid: Grid, groups: Tensor, importance: Tensor, starts: Iterable[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Return the best least-squares scales and offsets, for the codes that any of the `starts` give."""
    shares = importance / importance.sum(-1, keepdim=True).clamp(min=1e-30)
    mean = (groups * shares).sum(-1)
    centred = groups - mean.unsqueeze(-1)
    best, middle, most = torch.full_like(mean, MIN_SCALE), torch.zeros_like(mean), torch.zeros_like(mean)
    for pairs in stacks(map(torch.stack, starts), groups):
        scales, offsets = pairs.unbind(1)
        codes = grid.nearest((groups - offsets.unsqueeze(-1)) / away_from_zero(scales).unsqueeze(-1))
        mean_code = (codes * shares).sum(-1)
        weighted = codes.sub_(mean_code.unsqueeze(-1)) * shares
        product, square = (weighted * centred).sum(-1), weighted.mul_(codes).sum(-1).clamp_(min=1e-6)
        fits = zip(product.square() / square, product / square, mean_code, strict=True)
        for explained, slope, code in fits:
            is_better = explained > most
            best, middle = torch.where(is_better, slope, best), torch.where(is_better, code, middle)
            most = torch.maximum(explained, most)
    return best, mean - best * middle


def least_error(
    grid: Grid, groups: Tensor, importance: Tensor, candidates: Iterable[QuantParams]
) -> QuantParams:
    """Return, group by group, the candidate with the least weighted squared error."""
    best, least = None, torch.full_like(groups[..., 0], torch.inf)
    for params in candidates:
        zero = None if params.zero_points is None else params.zero_points.unsqueeze(-1)
        x = groups * params.scales.reciprocal().unsqueeze(-1)
        codes = grid.nearest(x, zero)
        error = x.sub_(codes if zero is None else codes - zero).square_().mul_(importance).sum(-1)
        error, so_far = error * params.scales.square(), (best or params).parts()
        better = {name: torch.where(error < least, x, so_far[name]) for name, x in params.parts().items()}
        best = QuantParams(**better)
        least = torch.minimum(error, least)
    assert best is not None
    return best
