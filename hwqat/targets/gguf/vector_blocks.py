"""The bytes of llama.cpp's IQ1, IQ2 and IQ3 blocks, as `ggml-common.h` lays them out.

A block is some sections, and a section repeats a little-endian word of bit fields.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from hwqat.grids.i_quants import VectorGrid
from hwqat.grids.k_quants import BLOCK
from hwqat.grids.tensors import QuantizedWeight
from hwqat.grids.vector_codebook import RUN


@dataclass(frozen=True)
class Bits:
    """The next `count` values of one quantity, with `bits` bits of each from `shift` up."""

    of: Literal["unit", "multiples", "entries", "signs", "codebooks"]
    count: int
    bits: int
    shift: int = 0


Section = tuple[int, tuple[Bits, ...]]
"""A number of words, and the fields of each."""

UNIT: Section = 1, (Bits("unit", 4, 4),)  # an fp16 comes as its four nibbles
MULTIPLES, LOW_BYTES, SIGNS = (Bits("multiples", 2, 4),), (Bits("entries", 1, 8),), (Bits("signs", 1, 8),)
EVEN_SIGNS = Bits("signs", 4, 7), Bits("multiples", 1, 4)  # the eighth sign follows from the others
VECTOR_LAYOUTS: dict[str, tuple[Section, ...]] = {
    "iq1_s": (
        *(UNIT, (32, LOW_BYTES)),
        (8, (Bits("entries", 4, 3, shift=8), Bits("multiples", 1, 3), Bits("codebooks", 1, 1))),
    ),
    "iq1_m": (
        *((32, LOW_BYTES), (16, (Bits("entries", 2, 4, shift=8),))),
        (4, (Bits("multiples", 4, 3), Bits("unit", 1, 4))),
    ),
    "iq2_xxs": (UNIT, (8, (Bits("entries", 4, 8), *EVEN_SIGNS))),
    "iq2_xs": (UNIT, (32, (Bits("entries", 1, 9), Bits("signs", 1, 7))), (8, MULTIPLES)),
    "iq2_s": (UNIT, (32, LOW_BYTES), (32, SIGNS), (8, (Bits("entries", 4, 2, shift=8),)), (8, MULTIPLES)),
    "iq3_xxs": (UNIT, (64, LOW_BYTES), (8, EVEN_SIGNS)),
    "iq3_s": (UNIT, (64, LOW_BYTES), (8, (Bits("entries", 8, 1, shift=8),)), (32, SIGNS), (4, MULTIPLES)),
}


def to_vector_blocks(weight: QuantizedWeight, grid: VectorGrid) -> Tensor:
    """Return the weight's blocks, as (out, bytes)."""
    first, codes = grid.codebooks[0], weight.codes.reshape(-1, BLOCK)
    units, multiples = grid.multiples.split(weight.scales)
    halves = (units / grid.multiples.factor).half().view(torch.int16).view(-1, 1).long()
    parts = (
        (codes if first.signs == "none" else codes.abs()).float().view(len(codes), -1, first.entries.shape[1])
    )
    entries, *others = (codebook.numbers(parts) for codebook in grid.codebooks)
    values = {"unit": _fields(halves, 4, 4), "multiples": multiples.long() >> 1, "entries": entries}
    values["signs"] = (
        (codes < 0).view(torch.uint8).view(-1, RUN) << torch.arange(RUN, dtype=torch.uint8)
    ).sum(-1)
    if others:  # `numbers` takes the nearest level, so it finds an entry in the wrong codebook too
        values["codebooks"] = ~torch.isin(codes[:, :: grid.rounded_together], first.entries.unique())
        values["entries"] = torch.where(values["codebooks"].repeat_interleave(4, 1), others[0], entries)
    assert int(values["entries"].min()) >= 0
    sections = []
    for words, fields in VECTOR_LAYOUTS[grid.scheme.name]:
        word, place = torch.zeros(len(codes), words, dtype=torch.int64), 0
        for field in fields:
            own = values[field.of].long().view(len(codes), words, field.count) >> field.shift
            word |= _joined(own & (1 << field.bits) - 1, field.bits) << place
            place += field.count * field.bits
        sections.append(word.unsqueeze(2).view(torch.uint8)[..., : place // 8].flatten(1))
    return torch.cat(sections, 1).view(len(weight.codes), -1)


def from_vector_blocks(stored: Tensor, grid: VectorGrid) -> QuantizedWeight:
    layout, first = VECTOR_LAYOUTS[grid.scheme.name], grid.codebooks[0]
    sizes = [words * sum(field.count * field.bits for field in fields) // 8 for words, fields in layout]
    values: dict[str, Tensor] = {}
    for (words, fields), part in zip(layout, stored.reshape(-1, sum(sizes)).split(sizes, 1), strict=True):
        word = _joined(part.long().view(len(part), words, -1), 8)
        for field in fields:
            own = _fields(word, field.count, field.bits) << field.shift
            values[field.of], word = own | values.get(field.of, 0), word >> field.count * field.bits
    entries = values["entries"]
    if "codebooks" in values:
        entries += len(first.entries) * values["codebooks"].repeat_interleave(4, 1)
    codes = (
        torch.cat([one.entries for one in grid.codebooks]).index_select(0, entries.flatten()).view(-1, RUN)
    )
    if "signs" in values:
        signs = 1 - 2 * _fields(torch.arange(256).unsqueeze(1), RUN, 1)
        if first.signs == "even":
            signs[:, -1] = signs[:, :-1].prod(1)
        codes *= signs.to(torch.int8).index_select(0, values["signs"].flatten())
    units = _joined(values["unit"], 4).to(torch.int16).view(torch.float16).float() * grid.multiples.factor
    scales = units.unsqueeze(1) * (2 * values["multiples"] + 1)
    return QuantizedWeight(codes.view(len(stored), -1), scales.view(len(stored), -1))


def _joined(values: Tensor, bits: int) -> Tensor:
    """Return a word for each row of the last dimension, with the first value in its lowest bits."""
    return (values << bits * torch.arange(values.shape[-1])).sum(-1)


def _fields(words: Tensor, count: int, bits: int) -> Tensor:
    """Return the lowest `count` values of each of (blocks, words), as a row for each block."""
    return (words.unsqueeze(2) >> bits * torch.arange(count) & (1 << bits) - 1).flatten(1)
