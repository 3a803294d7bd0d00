"""A tensor of a GGUF file, as some rows and columns of one of the model's."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hwqat.grids.tensors import QuantizedWeight
from hwqat.models.weights import Weights


@dataclass(frozen=True)
class Change:
    """What llama.cpp wants in place of the model's values. The result is always stored in float."""

    apply: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor], Tensor] | None = None


PLUS_ONE = Change(lambda x: x + 1, lambda x: x - 1)  # for a norm that multiplies by 1 + weight
DECAY = Change(lambda x: -x.exp(), lambda x: (-x).log())  # a recurrent layer's A, from its logarithm


@dataclass(frozen=True)
class Part:
    name: str
    key: str
    shape: tuple[int, ...]
    rows: Tensor | None = None
    """The rows that it takes, with the matrices of a stack one below the other."""
    columns: Tensor | None = None
    change: Change | None = None
    inputs_first: bool = False
    """Whether the model has it as (in, out). Rows and columns are those of (out, in)."""
    is_wide: bool = False
    """Whether llama.cpp takes its floats in nothing but fp32."""
    is_transposed: bool = False
    """Whether the file has the transpose of each matrix that the rows make."""

    @property
    def keeps_codes(self) -> bool:
        """Whether the file can hold a quantized weight's blocks. If not, it holds their values in float."""
        return not (self.change or self.is_transposed)

    def values(self, weights: Weights) -> Tensor:
        values = weights.floats(self.key, torch.float32)
        values = values.mT if self.inputs_first else values
        if self.rows is not None:
            values = (values.flatten(0, 1) if values.ndim == 3 else values)[self.rows]
        if self.columns is not None:
            values = values[..., self.columns]
        if self.is_transposed:
            values = values.reshape(*self.shape[:-2], self.shape[-1], self.shape[-2]).mT
        return (self.change.apply(values.float()) if self.change else values).reshape(self.shape)

    def codes(self, weight: QuantizedWeight) -> QuantizedWeight:
        """Return this part of a quantized weight. Columns move in whole blocks, with their scales."""
        weight, columns = weight if self.rows is None else weight.rows(self.rows), self.columns
        if columns is None:
            return weight

        def moved(part: Tensor) -> Tensor:
            size = len(columns) // part.shape[1]
            return part[:, columns[::size] // size]

        return weight.map(moved)

    def put_back(self, values: Tensor, whole: Tensor) -> None:
        """Write the part's values into the model's tensor. It is the reverse of `values`."""
        if self.change:
            assert self.change.undo is not None
            values = self.change.undo(values)
        values = values.mT.contiguous() if self.is_transposed else values
        whole = whole.mT if self.inputs_first else whole
        if self.columns is not None:
            whole[..., self.columns] = values
        elif self.rows is None:
            whole.copy_(values.view(whole.shape))
        elif whole.ndim == 3:
            height = whole.shape[1]
            whole[self.rows // height, self.rows % height] = values.view(len(self.rows), -1)
        else:
            whole[self.rows] = values.view(len(self.rows), *whole.shape[1:])


def split(part: Part, names: tuple[str, ...]) -> list[Part]:
    """Split a part into equal runs of its rows, or in a stack of each matrix's, under these names."""
    if len(names) == 1:
        return [replace(part, name=names[0])]
    outer, inner = (part.shape[:-1], part.shape[-1:]) if part.shape[1:] else (part.shape, ())
    runs = torch.arange(torch.Size(outer).numel()).view(outer).chunk(len(names), dim=-1)
    return [
        replace(part, name=name, shape=(*rows.shape, *inner), rows=rows.flatten())
        for name, rows in zip(names, runs, strict=True)
    ]


def neighbours_paired(height: int, head_size: int) -> Tensor:
    """Return a query's or key's row order: llama.cpp rotates neighbours, transformers a head's halves."""
    return torch.arange(height).view(-1, 2, head_size // 2).mT.flatten()
