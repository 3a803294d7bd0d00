"""llama.cpp's plain blocks: 32 integer codes and an fp16 scale."""

from abc import abstractmethod

import torch
from torch import Tensor

from hwqat.grids.grid import divide, extremes
from hwqat.grids.integer import IntegerGrid
from hwqat.grids.tensors import Fit, QuantizedWeight


class GgmlGrid(IntegerGrid):
    is_adjustable = False
    scale_dtype = torch.float16
    table_schemes = {"auto": "q8_0", "int4": "q4_0", "int8": "q8_0"}

    def encode(self, weight: Tensor, fit: Fit | None = None) -> QuantizedWeight:
        if fit:
            return super().encode(weight, fit)
        # llama.cpp takes codes from the scale before it is rounded, and has its own ways with ties.
        groups = self.groups(weight)
        exact = self.span(groups)[0]
        codes = self._round(groups * torch.where(exact == 0, 0, exact.reciprocal()).unsqueeze(-1))
        return QuantizedWeight(codes.to(torch.int8).flatten(1), exact.to(self.scheme.scale_dtype))

    @abstractmethod
    def _round(self, x: Tensor) -> Tensor: ...


class Q4Grid(GgmlGrid):
    def span(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        return extremes(groups) / self.limits[0], None  # the extreme weight takes the extra code, -8

    def _round(self, x: Tensor) -> Tensor:
        return (x + 8.5).trunc().clamp(max=15) - 8


class Q8Grid(GgmlGrid):
    def span(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        return divide(groups.abs().amax(-1), self.limits[1]), None

    def _round(self, x: Tensor) -> Tensor:
        return x.trunc() + (2 * x.frac()).trunc()  # ties away from zero
