"""Evenly spaced codes, scaled as torchao does it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hwqat.grids.grid import MIN_SCALE, Grid, divide, extremes


class IntegerGrid(Grid):
    is_adjustable = True

    @property
    def limits(self) -> tuple[float, float]:
        half = 2 ** (self.scheme.weight_bits - 1)
        return -half, half - 1

    @property
    def search_factors(self) -> Sequence[float]:
        """The factors to try. The fewer the codes, the more clipping pays."""
        reaches = {6: (0.96, 1.12), 5: (0.92, 1.14), 4: (0.84, 1.16), 3: (0.7, 1.25), 2: (0.5, 1.2)}
        reach = reaches.get(self.scheme.weight_bits)
        return torch.linspace(*reach, 17).tolist() if reach else [1.0, 1.01]

    def nearest(self, x: Tensor, zero_points: Tensor | None = None) -> Tensor:
        return (x.round() if zero_points is None else x.round().add_(zero_points)).clamp_(*self.limits)

    def to_indexes(self, codes: Tensor) -> Tensor:
        return (codes.short() - int(self.limits[0])).to(torch.uint8)

    def from_indexes(self, indexes: Tensor) -> Tensor:
        wide = torch.int16 if self.packed_bits == 8 else torch.int8
        return indexes.to(wide).add_(int(self.limits[0])).to(torch.int8)

    def _search_start(self, groups: Tensor, signed: bool) -> tuple[Tensor, Tensor | None]:
        # There is one more negative code than positive. A signed scale gives it to the extreme weight.
        extreme = extremes(groups)
        return (extreme if signed else -extreme.abs()) / self.limits[0], None


class ZeroPointGrid(IntegerGrid):
    """Each group also has the code that stands for zero, so that its range need not be symmetric."""

    has_zero_points = True

    def bits_per_weight(self, width: int) -> float:
        return super().bits_per_weight(width) + self.scheme.weight_bits / self._group_size(width)

    def span(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        return affine_span(groups, *self.limits)

    def _search_start(self, groups: Tensor, signed: bool) -> tuple[Tensor, Tensor | None]:
        return self.span(groups)


def affine_span(x: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Return the scale and zero point of each row of x, over a range that always holds zero."""
    least = x.amin(-1).clamp(max=0)
    scales = divide(x.amax(-1).clamp(min=0) - least, high - low).clamp(min=MIN_SCALE)
    return scales, (low - (least / scales).round()).clamp(low, high)
