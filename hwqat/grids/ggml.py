"""llama.cpp's plain blocks: 32 codes, an fp16 scale, and in some an fp16 offset."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from hwqat.grids.codebook import CodebookGrid
from hwqat.grids.grid import divide, extremes
from hwqat.grids.integer import IntegerGrid
from hwqat.grids.offsets import OffsetGrid
from hwqat.grids.search import ScaleSearch
from hwqat.grids.tensors import QuantizedWeight, QuantParams

EMBEDDING_SCHEMES = {"auto": "q6_k", "int4": "iq4_nl", "int8": "q8_0"}


class GgmlGrid(IntegerGrid):
    is_adjustable = False
    scale_dtype = torch.float16
    embedding_schemes = {"auto": "q8_0", "int4": "q4_0", "int8": "q8_0"}

    def encode(self, weight: Tensor, params: QuantParams | None = None) -> QuantizedWeight:
        if params:
            return super().encode(weight, params)
        # llama.cpp takes codes from the scale before it is rounded, and has its own ways with ties.
        groups = self.groups(weight)
        exact = self.span(groups)[0]
        codes = self._round(groups * _inverse(exact))
        return QuantizedWeight(codes.to(torch.int8).flatten(1), exact.to(self.scheme.scale_dtype))

    @abstractmethod
    def _round(self, x: Tensor) -> Tensor: ...


class Q4Grid(GgmlGrid):
    def span(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        return extremes(groups) / self.limits[0], None  # the extreme weight takes the extra code, -8

    def _round(self, x: Tensor) -> Tensor:
        low, high = self.limits
        return ((x + (0.5 - low)).trunc() + low).clamp(max=high)


class Q5Grid(Q4Grid):
    embedding_schemes = EMBEDDING_SCHEMES


class Q8Grid(GgmlGrid):
    def span(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        return divide(groups.abs().amax(-1), self.limits[1]), None

    def _round(self, x: Tensor) -> Tensor:
        return x.trunc() + (2 * x.frac()).trunc()  # ties away from zero


class GgmlOffsetGrid(OffsetGrid):
    """Q4_1 and Q5_1."""

    scale_dtype = torch.float16
    embedding_schemes = EMBEDDING_SCHEMES

    def encode(self, weight: Tensor, params: QuantParams | None = None) -> QuantizedWeight:
        if params:
            return super().encode(weight, params)
        groups = self.groups(weight)
        least = groups.amin(-1)
        exact = divide(groups.amax(-1) - least, self.limits[1])
        codes = ((groups - least.unsqueeze(-1)) * _inverse(exact) + 0.5).trunc().clamp(max=self.limits[1])
        return QuantizedWeight(codes.to(self.code_dtype).flatten(1), exact.half(), offsets=least.half())


class Iq4Grid(CodebookGrid):
    """IQ4_NL: each weight picks one of 16 values, which lie closer together near zero."""

    values = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    scale_dtype = torch.float16
    embedding_schemes = EMBEDDING_SCHEMES

    @property
    def search_factors(self) -> Sequence[float]:
        """Factors of both signs: the codebook is lopsided, so the extreme weight may suit either end."""
        return [*torch.linspace(0.9, 1.25, 8).tolist(), *torch.linspace(-1.02, -1.42, 6).tolist()]

    def span(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        return divide(extremes(groups), self.limits[0]), None

    def nearest(self, x: Tensor, zero_points: Tensor | None = None) -> Tensor:
        # Every border between two values is a multiple of a half, and a look-up is quicker than a search.
        halves = (2 * x).ceil_().clamp_(-256, 256).nan_to_num_().int().add_(256)
        return _by_halves(self, x.device).index_select(0, halves.flatten()).view(x.shape)

    def _search(self, search: ScaleSearch, signed: bool) -> QuantParams:
        return QuantParams(scales := self.storable(self._fitted_scales(search)), scales)


@cache
def _by_halves(grid: CodebookGrid, device: torch.device) -> Tensor:
    return CodebookGrid.nearest(grid, torch.arange(-256, 257, device=device) / 2)


def _inverse(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, scales.reciprocal()).unsqueeze(-1)
