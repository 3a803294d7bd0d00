"""Choosing among candidate scales and offsets, by each group's weighted squared error."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hwqat.grids.residuals import Levels, ResidualSums
from hwqat.grids.tensors import QuantParams


@dataclass(frozen=True)
class ScaleSearch:
    """Candidates are stacked as (candidates, rows, groups), and none of their scales is zero."""

    groups: Tensor
    """(rows, groups, size), from matrices of one height that lie below each other."""
    importance: Tensor
    """(matrices, groups, size)"""
    levels: Levels
    kernel: ResidualSums

    def least_error(self, scales: Tensor, zero_points: Tensor | None = None) -> QuantParams:
        """Return each group's best candidate."""
        best = _least(self._sums(scales, zero_points, fit=False)[0].mul_(scales).mul_(scales))
        return QuantParams(scales, scales, zero_points).map(lambda part: part.gather(0, best)[0])

    def fitted_scales(self, scales: Tensor) -> Tensor:
        """Return the best least-squares scales, not yet storable, for the codes that any candidate gives."""
        squares, product, code_squares = self._sums(scales, None, fit=True).unbind()[:3]
        slopes = product / code_squares.clamp_(min=1e-30)
        best = _least(squares.addcmul_(slopes, product, value=-1).mul_(scales).mul_(scales))
        return (scales.gather(0, best) * (1 + slopes.gather(0, best)))[0]

    def fitted_lines(self, scales: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the best least-squares scales and offsets, for the codes that any candidate gives."""
        sums, totals = self._sums(scales, -offsets / scales, fit=True), self.importance.sum(-1, keepdim=True)
        sums.unflatten(2, (len(totals), -1)).div_(totals.mT.clamp(min=1e-30))
        squares, product, code_squares, residual, code = sums
        covariance, variance = product.addcmul_(residual, code, value=-1), code_squares - code.square()
        # Where all codes are equal, the variance is only rounding noise.
        slopes = torch.where(variance > 1e-5 * code_squares, covariance / variance, 0)
        squares.addcmul_(residual, residual, value=-1).addcmul_(slopes, covariance, value=-1)
        best = _least(squares.mul_(scales).mul_(scales))
        scales, offsets, slopes, residual, code = (
            x.gather(0, best)[0] for x in (scales, offsets, slopes, residual, code)
        )
        return scales * (1 + slopes), offsets + scales * (residual - slopes * code)

    def _sums(self, scales: Tensor, zeros: Tensor | None, fit: bool) -> Tensor:
        zeros = None if zeros is None else zeros.contiguous()
        return self.kernel(self.groups, self.importance, scales.contiguous(), zeros, self.levels, fit)


def _least(errors: Tensor) -> Tensor:
    return errors.min(0, keepdim=True).indices
