"""Triton kernels that work on codes: taking them on a grid, expanding them, and multiplying them."""

# Triton reads a kernel's annotations as its own types, and its decorator has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import torch
import triton
import triton.language as tl
from torch import Tensor

from hwqat.plugin import QuantizedActivations, QuantizedWeight
from hwqat_gpu.triton_kernel import TILE, group_tile, options, store, tile
from hwqat_gpu.triton_levels import Levels, level_arguments, nearest_level

TOKENS, ROWS = 64, 128  # of the product that one program computes


@triton.jit
def codes_on_grid(
    source,
    steps,
    zeros,
    target,
    count,
    table,
    low,
    high,
    TABLE_BITS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    group, inside = at // SIZE, at < count
    x = tl.load(source + at, mask=inside, other=0.0).to(tl.float32)
    x *= tl.div_rn(1.0, tl.load(steps + group, mask=inside, other=1.0))
    if zeros is not None:
        x += tl.load(zeros + group, mask=inside, other=0.0)
    store(target + at, nearest_level(x, table, low, high, TABLE_BITS), inside)


@triton.jit
def expand_codes(codes, scales, zeros, offsets, target, count, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    group, inside = at // SIZE, at < count
    x = tl.load(codes + at, mask=inside, other=0).to(tl.float32)
    if zeros is not None:
        x -= tl.load(zeros + group, mask=inside, other=0.0)
    x *= tl.load(scales + group, mask=inside, other=0.0).to(tl.float32)
    if offsets is not None:
        x += tl.load(offsets + group, mask=inside, other=0.0).to(tl.float32)
    store(target + at, x, inside)


@triton.jit
def sum_groups(
    grad,
    codes,
    scales,
    offsets,
    target,
    groups,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Sum gradient times weight over scale, for ROWS of the `groups` runs of SIZE elements."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * SIZE + columns, (rows < groups) & (columns < SIZE)
    x = tl.load(codes + at, mask=inside, other=0).to(tl.float32)
    if offsets is not None:
        offset = tl.load(offsets + rows, mask=rows < groups, other=0.0).to(tl.float32)
        x += tl.div_rn(offset, tl.load(scales + rows, mask=rows < groups, other=1.0).to(tl.float32))
    x *= tl.load(grad + at, mask=inside, other=0.0).to(tl.float32)
    store(target + rows, tl.sum(x, 1, keep_dims=True), rows < groups)


@triton.jit
def multiply_codes(
    x,
    x_scales,
    x_zeros,
    weight,
    scales,
    target,
    tokens,
    rows,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    SHIFTED: tl.constexpr,
    DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Multiply a tile of x (tokens, GROUPS * SIZE) by the transposed weight, DEPTH inputs at a time."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    zero = tl.load(x_zeros + token, mask=token < tokens, other=0.0).to(tl.int32)
    total = tl.zeros((TOKENS, ROWS), tl.float32)
    for group in range(GROUPS):
        sums = tl.zeros((TOKENS, ROWS), tl.int32)
        for start in range(0, SIZE, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            across, down = inner[None, :], inner[:, None]
            a = tl.load(
                x + (token * GROUPS + group) * SIZE + across, mask=(token < tokens) & (across < SIZE), other=0
            )
            b = tl.load(
                weight + (row * GROUPS + group) * SIZE + down, mask=(row < rows) & (down < SIZE), other=0
            )
            sums = tl.dot(a, b, sums, out_dtype=tl.int32)
            if SHIFTED:
                sums -= zero * tl.sum(b.to(tl.int32), 0, keep_dims=True)
        total += sums.to(tl.float32) * tl.load(scales + row * GROUPS + group, mask=row < rows, other=0.0)
    total *= tl.load(x_scales + token, mask=token < tokens, other=0.0)
    store(target + token * rows + row, total, (token < tokens) & (row < rows))


def product_constants(size: int, groups: int, shifted: bool) -> dict[str, int]:
    """Return the compile-time arguments of `multiply_codes`. An int8 `tl.dot` is at least 32 deep."""
    sides = {"DEPTH": min(128, max(32, 1 << (size - 1).bit_length())), "TOKENS": TOKENS, "ROWS": ROWS}
    return {"SIZE": size, "GROUPS": groups, "SHIFTED": shifted} | sides


def on_grid(weight: Tensor, steps: Tensor, zeros: Tensor | None, levels: Levels) -> Tensor:
    """Return the nearest codes: int8, or with `zeros` uint8."""
    codes, count = (
        torch.empty_like(weight, dtype=torch.int8 if zeros is None else torch.uint8),
        weight.numel(),
    )
    fixed = {"SIZE": count // steps.numel(), "BLOCK": tile(count, TILE)}
    launch = codes_on_grid[(triton.cdiv(count, fixed["BLOCK"]),)]
    launch(
        weight, steps, zeros, codes, count, **level_arguments(levels, weight.device), **fixed, **options(1)
    )
    return codes


def expand(coded: QuantizedWeight | QuantizedActivations, dtype: torch.dtype) -> Tensor:
    out, count = torch.empty_like(coded.codes, dtype=dtype), coded.codes.numel()
    by_group, block = (coded.scales, coded.zero_points, getattr(coded, "offsets", None)), tile(count, TILE)
    launch = expand_codes[(triton.cdiv(count, block),)]
    launch(coded.codes, *by_group, out, count, count // coded.scales.numel(), block, **options(1))
    return out


def group_sums(grad: Tensor, weight: QuantizedWeight) -> Tensor:
    out = grad.new_empty(weight.scales.shape, dtype=torch.float32)
    fixed = group_tile(size := grad.numel() // out.numel(), out.numel())
    launch = sum_groups[(triton.cdiv(out.numel(), fixed["ROWS"]),)]
    launch(grad, weight.codes, weight.scales, weight.offsets, out, out.numel(), **fixed, **options(size))
    return out


def product(
    x: Tensor,
    x_scales: Tensor,
    x_zeros: Tensor,
    weight: Tensor,
    scales: Tensor,
    shifted: bool,
    dtype: torch.dtype,
) -> Tensor:
    (tokens, width), (rows, groups) = x.shape, scales.shape
    out = x.new_empty(tokens, rows, dtype=dtype)
    launch = multiply_codes[(triton.cdiv(tokens, TOKENS), triton.cdiv(rows, ROWS))]
    fixed = product_constants(width // groups, groups, shifted)
    operands = x, x_scales, x_zeros, weight, scales
    launch(*operands, out, tokens, rows, **fixed, num_warps=8, enable_fp_fusion=True)
    return out
