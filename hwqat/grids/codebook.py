"""Grids whose codes are a codebook of values, which need not be evenly spaced."""

from collections.abc import Sequence
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from hwqat.grids.grid import Grid
from hwqat.grids.residuals import Levels, nearest_level, nearest_places


class CodebookGrid(Grid):
    """A weight's `codes` hold the values themselves, so that they too are only multiplied by a scale."""

    values: ClassVar[Sequence[float]]
    """The codebook, in rising order, with each value exact in `code_dtype`."""

    @property
    def limits(self) -> tuple[float, float]:
        return self.levels[0], self.levels[-1]

    @property
    def levels(self) -> Levels:
        return tuple(self.values)

    @property
    def search_factors(self) -> Sequence[float]:
        return torch.linspace(0.85, 1.55, 17).tolist()

    def nearest(self, x: Tensor, zero_points: Tensor | None = None) -> Tensor:
        return nearest_level(x.float(), self.levels)

    def to_indexes(self, codes: Tensor) -> Tensor:
        if codes.dtype != torch.int8:
            return nearest_places(codes.float(), self.levels).to(torch.uint8)
        places = codes.flatten().int().add_(128)
        return _by_bytes(self.levels, codes.device).index_select(0, places).view(codes.shape)

    def from_indexes(self, indexes: Tensor) -> Tensor:
        codebook = torch.tensor(self.levels, dtype=self.code_dtype, device=indexes.device)
        return codebook.index_select(0, indexes.flatten().int()).view(indexes.shape)


@cache
def _by_bytes(levels: Levels, device: torch.device) -> Tensor:
    return nearest_places(torch.arange(-128.0, 128.0, device=device), levels).to(torch.uint8)
