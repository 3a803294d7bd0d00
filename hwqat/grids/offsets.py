"""Grids on which a weight is an unsigned code times its group's scale, plus its group's float offset."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hwqat.grids.grid import Grid, away_from_zero, divide
from hwqat.grids.search import ScaleSearch
from hwqat.grids.tensors import QuantizedWeight, QuantParams


class OffsetGrid(Grid):
    """Each offset is held as the fractional code that stands for zero, so that it follows a learnt scale."""

    code_dtype = torch.uint8

    @property
    def limits(self) -> tuple[float, float]:
        return 0, 2**self.scheme.weight_bits - 1

    @property
    def reach(self) -> float:
        return self.limits[1] / 2

    @property
    def search_factors(self) -> Sequence[float]:
        """Factors from a little more than the group's range to that less a step and a half."""
        return [self.limits[1] / (self.limits[1] + more) for more in torch.linspace(-0.6, 1.5, 8).tolist()]

    def bits_per_weight(self, width: int) -> float:
        return self.scheme.weight_bits + 16 * self.scheme.scale_dtype.itemsize / self._group_size(width)

    def nearest(self, x: Tensor, zero_points: Tensor | None = None) -> Tensor:
        return (x if zero_points is None else x + zero_points).round().clamp_(*self.limits)

    def to_indexes(self, codes: Tensor) -> Tensor:
        return codes.to(torch.uint8)

    def from_indexes(self, indexes: Tensor) -> Tensor:
        return indexes

    def storable_offsets(self, offsets: Tensor) -> Tensor:
        return offsets.to(self.scheme.scale_dtype).float()

    def params_by_range(self, weight: Tensor) -> QuantParams:
        groups = self.groups(weight)
        offsets = self.storable_offsets(self._least(groups))
        return _as_params(self.storable(divide(groups.amax(-1) - offsets, self.limits[1])), offsets)

    def with_params(self, codes: Tensor, params: QuantParams) -> QuantizedWeight:
        assert params.zero_points is not None
        offsets, dtype = self.storable_offsets(-params.zero_points * params.scales), self.scheme.scale_dtype
        return QuantizedWeight(codes, params.scales.to(dtype), offsets=offsets.to(dtype))

    def _least(self, groups: Tensor) -> Tensor:
        return groups.amin(-1)

    def _search(self, search: ScaleSearch, signed: bool) -> QuantParams:
        least, top = self._least(search.groups), self.limits[1]
        whole = (search.groups.amax(-1) - least) / top
        tried = self._candidates(whole)
        # What a narrower grid leaves out lies at the upper end, or at the lower one.
        offsets = torch.cat([least.expand_as(tried), least + top * (whole - tried)])
        fitted = search.fitted_lines(away_from_zero(tried).repeat(2, 1, 1), offsets)
        scales, offsets = self._storable_pairs(*fitted)
        return search.least_error(scales, -offsets / scales)

    def _storable_pairs(self, scales: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Return stacked scales and offsets. Any choice among them, by group, must be storable too."""
        stored = self.storable(scales)
        return stored[None], self.storable_offsets(offsets + (scales - stored) * self.limits[1] / 2)[None]


class MlxGrid(OffsetGrid):
    """MLX's affine mode, whose scales and offsets have the model's dtype."""

    group_sizes = 32, 64, 128
    embedding_schemes = {"auto": "mlx6", "int4": "mlx4", "int8": "mlx8"}


def _as_params(scales: Tensor, offsets: Tensor) -> QuantParams:
    return QuantParams(scales, scales, -offsets / scales)
