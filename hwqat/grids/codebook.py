"""Grids whose codes are a codebook of values, which need not be evenly spaced."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from hwqat.grids.grid import Grid
from hwqat.grids.residuals import Levels


class CodebookGrid(Grid):
    """A weight's `codes` hold the values themselves, so that they too are only multiplied by a scale."""

    values: ClassVar[Sequence[float]]
    """The codebook, in rising order, with each value exact in `code_dtype`."""

    @property
    def limits(self) -> tuple[float, float]:
        return self.values[0], self.values[-1]

    @property
    def levels(self) -> Levels:
        return tuple(self.values)

    @property
    def search_factors(self) -> Sequence[float]:
        return torch.linspace(0.85, 1.55, 17).tolist()

    def nearest(self, x: Tensor, zero_points: Tensor | None = None) -> Tensor:
        return self.from_indexes(self.to_indexes(x)).float()

    def to_indexes(self, codes: Tensor) -> Tensor:
        codebook = torch.tensor(self.values, dtype=torch.float32, device=codes.device)
        borders = (codebook[1:] + codebook[:-1]) / 2
        return torch.searchsorted(borders, codes.float().contiguous()).to(torch.uint8)

    def from_indexes(self, indexes: Tensor) -> Tensor:
        codebook = torch.tensor(self.values, dtype=self.code_dtype, device=indexes.device)
        return codebook.index_select(0, indexes.flatten().int()).view(indexes.shape)
