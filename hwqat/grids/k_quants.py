"""llama.cpp's blocks of 256 weights, whose groups' scales are small integers times one fp16 for the block."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hwqat.grids.ggml import EMBEDDING_SCHEMES, Iq4Grid
from hwqat.grids.grid import Grid, divide, extremes
from hwqat.grids.integer import IntegerGrid
from hwqat.grids.offsets import OffsetGrid
from hwqat.grids.residuals import on_device
from hwqat.grids.search import ScaleSearch
from hwqat.grids.tensors import QuantParams

BLOCK = 256
LEAST_FP16, GREATEST_FP16 = 2.0**-24, 65504.0


@dataclass(frozen=True)
class Multiples:
    """(out, groups) values, of which each `count` neighbours are multiples of one fp16 `unit`.

    The largest always takes the `extreme` multiple, so the values alone give their unit back, exactly.
    """

    count: int
    bits: int
    signed: bool
    has_zero: bool = False
    """Whether 0 is a multiple. It is not for a scale, since weights are divided by that."""

    @property
    def limits(self) -> tuple[int, int]:
        return (-(1 << self.bits - 1), (1 << self.bits - 1) - 1) if self.signed else (0, (1 << self.bits) - 1)

    @property
    def extreme(self) -> int:
        return self.limits[not self.signed]

    def split(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the nearest (out, blocks, 1) units and (out, blocks, count) multiples, in fp32."""
        blocks = torch.unflatten(values if self.signed else values.abs(), 1, (-1, self.count))
        largest = extremes(blocks).unsqueeze(-1) if self.signed else blocks.amax(-1, keepdim=True)
        exact, is_largest = divide(largest, self.extreme), blocks == largest
        units = exact.abs().clamp_(0 if self.has_zero else LEAST_FP16, GREATEST_FP16).half().float()
        units = torch.where(exact < 0, -units, units) if self.signed else units
        if self.has_zero:
            multiples = (blocks / units.masked_fill(units == 0, 1)).round_().clamp_(*self.limits)
            is_largest &= units != 0
        elif self.signed:
            multiples = (x := blocks / units).round().clamp_(*self.limits)
            multiples = torch.where(multiples == 0, torch.where(x < 0, -1, 1), multiples)
        else:
            multiples = (blocks / units).round_().clamp_(1, self.extreme)
        return units, multiples.masked_fill_(is_largest, self.extreme)

    def nearest(self, values: Tensor) -> Tensor:
        units, multiples = self.split(values)
        return (units * multiples).flatten(1)

    def around(self, values: Tensor) -> Tensor:
        """Return the nearest values, stacked on the multiples next to those under the same units."""
        units, multiples = self.split(values)
        moved = (multiples + on_device((0, -1, 1), values.device).view(3, 1, 1, 1)).clamp_(*self.limits)
        stays = (multiples == self.extreme) | ((moved == 0) & (not self.has_zero))
        return (units * torch.where(stays, multiples, moved)).flatten(2)


class TwoLevels(Grid):
    is_adjustable = False
    scale_dtype = torch.float32  # which holds a unit times a multiple exactly
    embedding_schemes = EMBEDDING_SCHEMES
    signed_scales: ClassVar[bool] = True

    @property
    def block_size(self) -> int:
        return BLOCK

    @property
    def multiples(self) -> Multiples:
        bits = {2: 4, 6: 8}.get(self.scheme.weight_bits, 6)
        return Multiples(BLOCK // self._group_size(BLOCK), bits, self.signed_scales)

    def bits_per_weight(self, width: int) -> float:
        return self.scheme.weight_bits + (self.multiples.count * self.multiples.bits + 16) / BLOCK

    def storable(self, scales: Tensor) -> Tensor:
        return self.multiples.nearest(scales)


class SignedTwoLevels(TwoLevels):
    def span(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        return divide(extremes(groups), self.limits[0]), None

    def _search(self, search: ScaleSearch, signed: bool) -> QuantParams:
        return search.least_error(self.multiples.around(self._fitted_scales(search)))


class SymmetricKGrid(SignedTwoLevels, IntegerGrid):
    """Q3_K and Q6_K."""


class Iq4XsGrid(SignedTwoLevels, Iq4Grid):
    pass


class OffsetKGrid(TwoLevels, OffsetGrid):
    """Q2_K, Q4_K and Q5_K. Their offsets are never positive, and have a unit of their own."""

    signed_scales = False

    @property
    def depths(self) -> Multiples:
        """The format of the offsets' depths below zero."""
        return Multiples(self.multiples.count, self.multiples.bits, signed=False, has_zero=True)

    def bits_per_weight(self, width: int) -> float:
        return 2 * super().bits_per_weight(width) - self.scheme.weight_bits

    def storable_offsets(self, offsets: Tensor) -> Tensor:
        return -self.depths.nearest(offsets.clamp(max=0))

    def _least(self, groups: Tensor) -> Tensor:
        return groups.amin(-1).clamp(max=0)

    def _storable_pairs(self, scales: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        scales = scales + offsets.clamp(min=0) / self.limits[1]  # the top of the grid stays where it was
        scales, depths = self.multiples.around(scales), self.depths.around(offsets.clamp(max=0))
        return scales.repeat_interleave(len(depths), 0), -depths.repeat(len(scales), 1, 1)
