"""Triton kernels for llama.cpp's blocks: its rounding of inputs, and its two levels of scales."""

# Triton reads a kernel's annotations as its own types, and its decorator has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import torch
import triton
import triton.language as tl
from torch import Tensor

from hwqat.plugin import Scheme
from hwqat_gpu.triton_kernel import clamp, group_tile, nearest, options, store

BLOCK = 256  # weights, whose groups' scales are multiples of one fp16 unit
MULTIPLE_BITS = {"q2_k": 4, "q3_k": 6, "q4_k": 6, "q5_k": 6, "q6_k": 8, "iq4_xs": 6}


@triton.jit
def round_blocks(source, target, blocks, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Round ROWS of the `blocks` runs of SIZE elements, each to 255 evenly spaced values."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets, inside = rows * SIZE + columns, (rows < blocks) & (columns < SIZE)
    x = tl.load(source + offsets, mask=inside, other=0.0).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 2.0**-100), 127.0)
    store(target + offsets, nearest(x * tl.div_rn(1.0, scale)) * scale, inside)


@triton.jit
def round_to_multiples(
    scales,
    zeros,
    target,
    blocks,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Round each block's SIZE scales, or with `zeros` its offsets, to multiples of one fp16 unit.

    The first of the largest takes the extreme multiple. An offset is never positive, and a scale never zero.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * SIZE + columns, (rows < blocks) & (columns < SIZE)
    x = tl.load(scales + at, mask=inside, other=0.0)
    if zeros is not None:
        x *= tl.load(zeros + at, mask=inside, other=0.0)
        x = tl.where(x < 0, 0.0, x)  # the offset's depth below zero
    extreme: tl.constexpr = LOW if LOW < 0 else HIGH
    sizes = tl.abs(x)
    largest = tl.max(sizes, 1, keep_dims=True)
    least: tl.constexpr = 2.0**-24 if zeros is None else 0.0
    unit = clamp(tl.abs(tl.div_rn(largest, extreme)), least, 65504.0).to(tl.float16).to(tl.float32)
    if LOW < 0:
        first = tl.min(tl.where(sizes == largest, columns, SIZE), 1, keep_dims=True)
        largest = tl.sum(tl.where(columns == first, x, 0.0), 1, keep_dims=True)
        unit = tl.where(tl.div_rn(largest, extreme) < 0, -unit, unit)
    else:
        x = sizes
    exact = tl.div_rn(x, tl.where(unit == 0, 1.0, unit))
    multiples = clamp(nearest(exact), LOW, HIGH)
    if zeros is None:
        multiples = tl.where(multiples == 0, tl.where(exact < 0, -1.0, 1.0), multiples)
    rounded = unit * tl.where(x == largest, extreme, multiples)
    store(target + at, rounded if zeros is None else rounded * -1.0, inside)


def storable(scales: Tensor, zeros: Tensor | None = None, *, scheme: Scheme) -> Tensor:
    """Return the nearest scales that the scheme can store, or with `zeros` the nearest offsets."""
    count, size = 2.0 ** MULTIPLE_BITS[scheme.name], BLOCK // (scheme.group_size or BLOCK)
    limits = (-count / 2, count / 2 - 1) if scheme.symmetric else (0.0, count - 1)
    out, blocks = torch.empty_like(scales), scales.numel() // size
    fixed = group_tile(size, blocks)
    launch = round_to_multiples[(triton.cdiv(blocks, fixed["ROWS"]),)]
    launch(scales, zeros, out, blocks, *limits, **fixed, **options(size))
    return out


def fake_quantize(x: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    out, blocks = torch.empty_like(x, dtype=dtype), x.numel() // size
    fixed = group_tile(size, blocks)
    round_blocks[(triton.cdiv(blocks, fixed["ROWS"]),)](x, out, blocks, **fixed, **options(size))
    return out
