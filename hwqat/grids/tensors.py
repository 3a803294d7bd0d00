"""Quantized tensors, and the scales that a weight is quantized with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

WEIGHTS_AT_ONCE = 1 << 21


def row_slices(matrix: Tensor) -> list[slice]:
    """Slice a matrix's rows: on the host a few at a time, to save memory, and on a device all at once."""
    rows = max(1, WEIGHTS_AT_ONCE // max(1, matrix.shape[-1]) if matrix.is_cpu else len(matrix))
    return [slice(start, start + rows) for start in range(0, max(1, len(matrix)), rows)]


def by_rows(make: Callable[[slice], Tensor], matrix: Tensor) -> Tensor:
    """Return what `make` gives for each of the matrix's row slices, one below the other."""
    first, *others = row_slices(matrix)
    made = make(first)
    if not others:
        return made
    whole = made.new_empty(len(matrix), *made.shape[1:])
    whole[first] = made
    for rows in others:
        whole[rows] = make(rows)
    return whole


@dataclass(frozen=True)
class Tensors:
    """Tensors that belong together. Each has a row for every row of the matrix that they describe."""

    @classmethod
    def join(cls, pieces: Sequence[Self]) -> Self:
        """Concatenate the pieces, one below the other."""
        if len(pieces) == 1:
            return pieces[0]
        return cls(**{name: torch.cat([one.parts()[name] for one in pieces]) for name in pieces[0].parts()})

    def parts(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if part is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: function(part) for name, part in self.parts().items()})

    def to(self, device: torch.device) -> Self:
        return self.map(lambda part: part.to(device))

    def rows(self, index: Tensor | slice) -> Self:
        return self.map(lambda part: part[index])

    def equals(self, other: Self) -> bool:
        ours, theirs = self.parts(), other.parts()
        return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@dataclass(frozen=True)
class QuantizedWeight(Tensors):
    """`(codes - zero_points) * scales + offsets`, group by group."""

    codes: Tensor
    """(out, in): int8; uint8 beside offsets; or for float codes their values in bf16."""
    scales: Tensor
    """(out, groups), in the scheme's scale dtype. They may be negative."""
    zero_points: Tensor | None = None
    """(out, groups), int8, for asymmetric schemes only."""
    offsets: Tensor | None = None
    """Like the scales, for the schemes that have a float offset in each group."""

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.codes.numel() <= WEIGHTS_AT_ONCE:
            return self._values(dtype)
        return by_rows(lambda rows: self.rows(rows)._values(dtype), self.codes)

    def _values(self, dtype: torch.dtype) -> Tensor:
        groups = self.codes.reshape(*self.scales.shape, -1).float()
        if self.zero_points is not None:
            groups = groups - self.zero_points.unsqueeze(-1)
        groups = groups * self.scales.float().unsqueeze(-1)
        if self.offsets is not None:
            groups += self.offsets.float().unsqueeze(-1)
        return groups.flatten(1).to(dtype)


@dataclass(frozen=True)
class QuantizedActivations(Tensors):
    """(tokens, in) `codes` typed as a weight's, and fp32 `scales` and `zero_points` of (tokens, 1)."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return ((self.codes.float() - self.zero_points) * self.scales).to(dtype)


@dataclass(frozen=True)
class QuantParams(Tensors):
    """The quantization parameters of one weight. All are fp32, of (out, groups).

    A weight's code is chosen in units of `steps`, and stands for a multiple of `scales`. The two start
    equal, and are kept apart so that a scale can be learnt without flipping its codes.
    """

    steps: Tensor
    scales: Tensor
    zero_points: Tensor | None = None
    """The code that stands for zero. A fraction here gives a grid a float offset."""
