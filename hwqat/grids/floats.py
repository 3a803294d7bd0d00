"""Codes that are small floats: FP8, NVFP4 and MXFP4. Not every device has their dtypes, so none is used."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hwqat.grids.codebook import CodebookGrid
from hwqat.grids.grid import MIN_SCALE
from hwqat.grids.residuals import ResidualSums, residual_sums
from hwqat.grids.tensors import QuantizedWeight, QuantParams, by_rows

# NVFP4 divides its E4M3 scales by one more for the whole layer. A fixed power of two keeps every weight
# exact in bf16, and suits the servers that fuse layers and need theirs equal. It holds weights up to 42.
NVFP4_GLOBAL_SCALE = 64.0


@dataclass(frozen=True)
class SmallFloat:
    fraction_bits: int
    least_normal: float
    greatest: float

    def nearest(self, x: Tensor) -> Tensor:
        """Round to the nearest value of this format, with ties to even."""
        x = x.clamp(-self.greatest, self.greatest)
        steps = power_of_two_below(x).clamp(min=self.least_normal) * 2.0**-self.fraction_bits
        return (x / steps).round_().mul_(steps)

    def values(self) -> list[float]:
        found, steps = [0.0], self.least_normal * 2.0**-self.fraction_bits
        while found[-1] < self.greatest:
            steps *= 2 if found[-1] >= steps * 2 ** (self.fraction_bits + 1) else 1
            found.append(found[-1] + steps)
        return [-value for value in found[:0:-1]] + found


E2M1, E4M3 = SmallFloat(1, 1.0, 6.0), SmallFloat(3, 2.0**-6, 448.0)


class Fp8Grid(CodebookGrid):
    code_dtype = torch.bfloat16
    values = E4M3.values()

    @property
    def search_factors(self) -> Sequence[float]:
        return [1.0, 1.01]

    def nearest(self, x: Tensor, zero_points: Tensor | None = None) -> Tensor:
        return E4M3.nearest(x)

    def _in_units(self, groups: Tensor, steps: Tensor) -> Tensor:
        return groups / steps  # for this format torchao and compressed-tensors divide


class Fp8BlockGrid(Fp8Grid):
    """A square of 128 x 128 weights shares a scale, which each of its rows repeats here.

    The scales are powers of two. vLLM's DeepGEMM kernel rounds the weights again under any others.
    """

    rows_together = 128
    learns_scales = False

    def bits_per_weight(self, width: int) -> float:
        return 8 + 8 * self.scheme.scale_dtype.itemsize / (self.block_size * self.rows_together)

    def storable(self, scales: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(scales.abs(), (0, 0, 0, -len(scales) % self.rows_together))
        largest = padded.view(-1, self.rows_together, scales.shape[1]).amax(1).clamp(min=MIN_SCALE)
        below = power_of_two_below(largest)
        shared = torch.where(below < largest, 2 * below, below)
        return shared.repeat_interleave(self.rows_together, 0)[: len(scales)]

    def params_by_range(self, weight: Tensor) -> QuantParams:
        scales = self.storable(by_rows(lambda rows: self.span(self.groups(weight[rows]))[0], weight))
        return QuantParams(scales, scales)

    def search(
        self, weight: Tensor, importance: Tensor, signed: bool, kernel: ResidualSums = residual_sums
    ) -> QuantParams:
        return self.params_by_range(weight)  # a float's relative error is the same under any power of two

    def encode_by_rows(self, weight: Tensor, params: QuantParams | None = None) -> QuantizedWeight:
        return super().encode_by_rows(weight, params or self.params_by_range(weight))


class Fp4Grid(CodebookGrid):
    code_dtype = scale_dtype = torch.bfloat16
    learns_scales = False  # they have three bits after the point, or none
    values = E2M1.values()

    def bits_per_weight(self, width: int) -> float:
        return 4 + 8 / self.block_size

    def nearest(self, x: Tensor, zero_points: Tensor | None = None) -> Tensor:
        return E2M1.nearest(x)


class NvFp4Grid(Fp4Grid):
    def storable(self, scales: Tensor) -> Tensor:
        return E4M3.nearest(scales * NVFP4_GLOBAL_SCALE).clamp(min=2.0**-9) / NVFP4_GLOBAL_SCALE


class MxFp4Grid(Fp4Grid):
    """Its scales are powers of two."""

    @property
    def search_factors(self) -> Sequence[float]:
        return [0.5, 1, 2]

    def span(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        return power_of_two_below(groups.abs().amax(-1)) / 4, None

    def storable(self, scales: Tensor) -> Tensor:
        return power_of_two_below(scales.clamp(min=MIN_SCALE) * 2**0.5)


def power_of_two_below(x: Tensor) -> Tensor:
    return (x.contiguous().view(torch.int32) & 0x7F800000).view(torch.float32)
