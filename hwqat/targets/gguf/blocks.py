"""The bytes of llama.cpp's blocks, as `ggml-common.h` lays them out, to and from codes and scales.

A layout is a list of fields, each with some bits of one quantity, so one description serves both ways.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from hwqat.grids.grid import Grid
from hwqat.grids.i_quants import VectorGrid
from hwqat.grids.k_quants import OffsetKGrid, TwoLevels
from hwqat.grids.offsets import OffsetGrid
from hwqat.grids.tensors import QuantizedWeight, by_rows, row_slices
from hwqat.targets.gguf.vector_blocks import VECTOR_LAYOUTS, from_vector_blocks, to_vector_blocks

Quantity = Literal["codes", "unit", "offset", "multiples"]


@dataclass(frozen=True)
class Field:
    of: Quantity
    bits: int
    stride: int = 1
    """Values this far apart share a byte, from its lowest bits up."""
    shift: int = 0
    """The lowest of the value's bits that it holds."""


UNIT, OFFSET = Field("unit", 8), Field("offset", 8)  # an fp16 comes as its two bytes
NIBBLES, FIFTH_BITS = Field("codes", 4, 16), Field("codes", 1, shift=4)
LAYOUTS: dict[str, tuple[Field, ...]] = {
    "q4_0": (UNIT, NIBBLES),
    "q4_1": (UNIT, OFFSET, NIBBLES),
    "q5_0": (UNIT, FIFTH_BITS, NIBBLES),
    "q5_1": (UNIT, OFFSET, FIFTH_BITS, NIBBLES),
    "q8_0": (UNIT, Field("codes", 8)),
    "iq4_nl": (UNIT, NIBBLES),
    "iq4_xs": (UNIT, Field("multiples", 2, shift=4), Field("multiples", 4), NIBBLES),
    "q2_k": (Field("multiples", 4, 16), Field("codes", 2, 32), UNIT, OFFSET),
    "q3_k": (
        *(Field("codes", 1, 32, shift=2), Field("codes", 2, 32)),
        *(Field("multiples", 4, 8), Field("multiples", 2, 4, shift=4), UNIT),
    ),
    "q4_k": (UNIT, OFFSET, Field("multiples", 8), Field("codes", 4, 32)),
    "q5_k": (UNIT, OFFSET, Field("multiples", 8), Field("codes", 1, 32, shift=4), Field("codes", 4, 32)),
    "q6_k": (Field("codes", 4, 64), Field("codes", 2, 32, shift=4), Field("multiples", 8), UNIT),
}
BLOCK_SCHEMES = (*LAYOUTS, *VECTOR_LAYOUTS)


def to_blocks(weight: QuantizedWeight, grid: Grid) -> Tensor:
    """Return the weight's blocks, as (out, bytes)."""
    return by_rows(lambda rows: _to_blocks(weight.rows(rows), grid), weight.codes)


def _to_blocks(weight: QuantizedWeight, grid: Grid) -> Tensor:
    if isinstance(grid, VectorGrid):
        return to_vector_blocks(weight, grid)
    height, codes = len(weight.codes), grid.to_indexes(weight.codes)
    values = {"codes": codes ^ _sign_bit(grid)}
    units, offsets = weight.scales, weight.offsets
    if isinstance(grid, OffsetKGrid) and offsets is not None:
        (units, multiples), (offsets, depths) = grid.multiples.split(units), grid.depths.split(offsets)
        values["multiples"] = _fold(torch.cat([multiples, depths], -1).to(torch.uint8), grid)
    elif isinstance(grid, TwoLevels):
        units, multiples = grid.multiples.split(units)
        values["multiples"] = (multiples.int() + _bias(grid)).to(torch.uint8)
    for name, floats in ("unit", units), ("offset", offsets):
        values |= {} if floats is None else {name: floats.half().contiguous().view(torch.uint8)}
    count = weight.codes.numel() // grid.block_size
    fields = [_packed(values[field.of].reshape(count, -1), field) for field in LAYOUTS[grid.scheme.name]]
    return torch.cat(fields, 1).view(height, -1)


def from_blocks(stored: Tensor, grid: Grid) -> QuantizedWeight:
    return QuantizedWeight.join([_from_blocks(stored[rows], grid) for rows in row_slices(stored)])


def _from_blocks(stored: Tensor, grid: Grid) -> QuantizedWeight:
    if isinstance(grid, VectorGrid):
        return from_vector_blocks(stored, grid)
    height, fields = len(stored), LAYOUTS[grid.scheme.name]
    sizes = [_count(field.of, grid) * field.bits // 8 for field in fields]
    values: dict[str, Tensor] = {}
    for field, part in zip(fields, stored.reshape(-1, sum(sizes)).split(sizes, 1), strict=True):
        values[field.of] = _unpacked(part, field) | values.get(field.of, 0)
    indexes = values["codes"] ^ _sign_bit(grid)
    scales = values["unit"].view(torch.float16)
    offsets = values["offset"].view(torch.float16) if "offset" in values else None
    if isinstance(grid, OffsetKGrid) and offsets is not None:
        multiples, depths = _unfold(values["multiples"], grid).chunk(2, -1)
        scales, offsets = scales.float() * multiples, -(offsets.float() * depths)
    elif isinstance(grid, TwoLevels):
        scales = scales.float() * (values["multiples"].int() - _bias(grid)).to(torch.int8)
    assert (offsets is not None) == isinstance(grid, OffsetGrid)
    weight = QuantizedWeight(grid.from_indexes(indexes), scales, offsets=offsets)
    return weight.map(lambda part: part.reshape(height, -1))


def _packed(values: Tensor, field: Field) -> Tensor:
    bits = values >> field.shift & (1 << field.bits) - 1
    runs = bits.view(len(values), -1, 8 // field.bits, field.stride)
    return (runs << _places(field)).sum(2, dtype=torch.uint8).flatten(1)


def _unpacked(part: Tensor, field: Field) -> Tensor:
    runs = part.reshape(len(part), -1, 1, field.stride) >> _places(field) & (1 << field.bits) - 1
    return runs.flatten(1) << field.shift


def _places(field: Field) -> Tensor:
    return torch.arange(0, 8, field.bits, dtype=torch.uint8).unsqueeze(1)


def _count(of: Quantity, grid: Grid) -> int:
    """Return how many values of that quantity a block has."""
    if of != "multiples":
        return grid.block_size if of == "codes" else 2
    assert isinstance(grid, TwoLevels)
    return 12 if _is_folded(grid) else grid.multiples.count * (1 + isinstance(grid, OffsetKGrid))


def _sign_bit(grid: Grid) -> int:
    """Return the bit to flip: codes that fill a byte are stored signed, and all others as their rank."""
    return 128 if Field("codes", 8) in LAYOUTS[grid.scheme.name] else 0


def _bias(grid: TwoLevels) -> int:
    return 0 if grid.multiples.bits == 8 else -grid.multiples.extreme


def _is_folded(grid: TwoLevels) -> bool:
    return isinstance(grid, OffsetKGrid) and grid.multiples.bits == 6


def _fold(values: Tensor, grid: TwoLevels) -> Tensor:
    """Pack Q4_K's and Q5_K's 8 + 8 six-bit multiples into 12 bytes. The last four of each go in pieces."""
    if not _is_folded(grid):
        return values
    first, late, depths, late_depths = values.chunk(4, -1)
    pieces = first | late >> 4 << 6, depths | late_depths >> 4 << 6, late & 15 | late_depths << 4
    return torch.cat(pieces, -1)


def _unfold(stored: Tensor, grid: TwoLevels) -> Tensor:
    if not _is_folded(grid):
        return stored
    first, depths, rest = stored.chunk(3, -1)
    return torch.cat([first & 63, rest & 15 | first >> 6 << 4, depths & 63, rest >> 4 | depths >> 6 << 4], -1)
