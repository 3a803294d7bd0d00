"""A matmul in Triton that reads packed codes of 2 to 8 bits, and never writes out the float weight."""

# Triton reads a kernel's annotations as its own types, and its decorator has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
from collections.abc import Callable
from functools import reduce
from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from hwqat.plugin import QuantizedWeight
from hwqat_gpu.triton_kernel import ROOM, bf16_dot, store, tile
from hwqat_gpu.triton_levels import Levels, level_arguments

FEW_TOKENS = 16  # up to which the time goes into reading the weight, so that more programs should share it


@triton.jit
def _read_plane(plane, row, in_rows, start, WIDTH: tl.constexpr, BITS: tl.constexpr, DEPTH: tl.constexpr):
    """Return the BITS bits that a plane has for each of DEPTH inputs."""
    length: tl.constexpr = (WIDTH + 7) // 8 * BITS
    byte = start // 8 * BITS + tl.arange(0, DEPTH // 8 * BITS)[None, :]
    packed = tl.load(plane + row * length + byte, mask=in_rows & (byte < length), other=0).to(tl.int32)
    fields = packed[:, :, None] >> (tl.arange(0, 8 // BITS) * BITS)[None, None, :]
    return tl.reshape(fields & ((1 << BITS) - 1), (row.shape[0], DEPTH))


@triton.jit
def multiply_packed(
    x,
    lower,
    upper,
    scales,
    offsets,
    table,
    target,
    tokens,
    rows,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    LEAST: tl.constexpr,
    LOWER_BITS: tl.constexpr,
    UPPER_BITS: tl.constexpr,
    RUN: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Multiply a tile of x by the transposed weight, DEPTH inputs at a time. RUN inputs share a scale."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    in_tokens, in_rows = token < tokens, row < rows
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        ranks = _read_plane(lower, row, in_rows, start, WIDTH, LOWER_BITS, DEPTH)
        if upper is not None:
            ranks |= _read_plane(upper, row, in_rows, start, WIDTH, UPPER_BITS, DEPTH) << LOWER_BITS
        codes = (ranks + LEAST).to(tl.float32) if table is None else tl.load(table + ranks)
        first = start + tl.arange(0, DEPTH // RUN)[None, :] * RUN
        group, inside = row * (WIDTH // SIZE) + first // SIZE, in_rows & (first < WIDTH)
        weight = tl.reshape(codes, (ROWS, DEPTH // RUN, RUN))
        weight *= tl.load(scales + group, mask=inside, other=0.0).to(tl.float32)[:, :, None]
        if offsets is not None:
            weight += tl.load(offsets + group, mask=inside, other=0.0).to(tl.float32)[:, :, None]
        weight = tl.reshape(weight, (ROWS, DEPTH))
        inner = start + tl.arange(0, DEPTH)[:, None]
        inputs = tl.load(x + token * WIDTH + inner, mask=in_tokens & (inner < WIDTH), other=0.0)
        if inputs.dtype == tl.bfloat16:
            total = bf16_dot(weight, inputs, total)
        else:
            total = tl.dot(weight, inputs, total, input_precision="ieee")
    store(target + token * rows + row, total, in_tokens & in_rows)


def pack(weight: QuantizedWeight, levels: Levels) -> Callable[[Tensor], Tensor]:
    """Return the layer's product. It keeps each code's rank among the levels, in one or two planes of bytes.

    The lower plane has 2, 4 or 8 bits of each rank, and the upper one any that remain.
    """
    (rows, width), bits = weight.codes.shape, (len(levels) - 1).bit_length()
    table, size = level_arguments(levels, weight.codes.device)["table"], width // weight.scales.shape[1]
    if table is None:
        ranks = weight.codes.view(torch.uint8) + int(-levels[0])  # which wraps around, as int8 does
    else:
        ranks = reduce(torch.add, ((weight.codes > level).to(torch.uint8) for level in levels[:-1]))
    lower_bits = 1 << bits.bit_length() - 1
    upper_bits = bits - lower_bits
    planes = _plane(ranks, lower_bits), _plane(ranks >> lower_bits, upper_bits) if upper_bits else None
    by_group = [None if part is None else part.contiguous() for part in (weight.scales, weight.offsets)]
    form = width, size, int(levels[0]), lower_bits, upper_bits

    def linear(x: Tensor) -> Tensor:
        out, is_few = x.new_empty(len(x), rows), len(x) <= FEW_TOKENS
        across = tile(len(x), FEW_TOKENS if is_few else 256 // x.itemsize, 512)
        depth = tile(max(8, width), (256 if is_few else 128) // x.itemsize, 512)
        down = tile(rows, 32 if is_few else 64, ROOM // max(across, depth))
        launch = multiply_packed[triton.cdiv(len(x), across), triton.cdiv(rows, down)]
        tiles = gcd(size, depth), across, down, depth
        launch(x.contiguous(), *planes, *by_group, table, out, len(x), rows, *form, *tiles)
        return out

    return linear


def _plane(ranks: Tensor, bits: int) -> Tensor:
    """Pack the lowest bits of neighbours into bytes, the first in the lowest place."""
    fields = pad(ranks & (1 << bits) - 1, (0, -ranks.shape[1] % 8)).unflatten(1, (-1, 8 // bits))
    shifted: list[Tensor] = [fields[..., i] << i * bits for i in range(8 // bits)]
    return reduce(torch.bitwise_or, shifted).contiguous()
