"""Triton kernels that work on codes: taking them on a grid, expanding them, and multiplying them."""

# Triton reads a kernel's annotations as its own types, and its decorator has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import torch
import triton
import triton.language as tl
from torch import Tensor

from hwqat_gpu.triton_kernel import TILE, clamp, group_tile, nearest, options, store

TOKENS, ROWS = 64, 128  # of the product that one program computes


@triton.jit
def codes_on_grid(
    source, steps, target, count, SIZE: tl.constexpr, HALF_RANGE: tl.constexpr, BLOCK: tl.constexpr
):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(source + offsets, mask=inside, other=0.0).to(tl.float32)
    step = tl.load(steps + offsets // SIZE, mask=inside, other=1.0)
    codes = nearest(x * tl.div_rn(tl.full((BLOCK,), 1.0, tl.float32), step))
    store(target + offsets, clamp(codes, -HALF_RANGE, HALF_RANGE - 1), inside)


@triton.jit
def expand_codes(
    codes, scales, zeros, target, count, SIZE: tl.constexpr, SHIFTED: tl.constexpr, BLOCK: tl.constexpr
):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(codes + offsets, mask=inside, other=0).to(tl.float32)
    if SHIFTED:
        x -= tl.load(zeros + offsets // SIZE, mask=inside, other=0.0)
    store(target + offsets, x * tl.load(scales + offsets // SIZE, mask=inside, other=0.0), inside)


@triton.jit
def sum_groups(grad, codes, target, groups, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Sum gradient times code, for ROWS of the `groups` runs of SIZE elements."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets, inside = rows * SIZE + columns, (rows < groups) & (columns < SIZE)
    x = tl.load(grad + offsets, mask=inside, other=0.0).to(tl.float32)
    x *= tl.load(codes + offsets, mask=inside, other=0).to(tl.float32)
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
    tile = {"DEPTH": min(128, max(32, 1 << (size - 1).bit_length())), "TOKENS": TOKENS, "ROWS": ROWS}
    return {"SIZE": size, "GROUPS": groups, "SHIFTED": shifted} | tile


def on_grid(weight: Tensor, steps: Tensor, bits: int) -> Tensor:
    codes, count = torch.empty_like(weight, dtype=torch.int8), weight.numel()
    launch = codes_on_grid[(triton.cdiv(count, TILE),)]
    launch(weight, steps, codes, count, count // steps.numel(), 2.0 ** (bits - 1), TILE, **options(1))
    return codes


def expand(codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    out, count = torch.empty_like(codes, dtype=dtype), codes.numel()
    launch = expand_codes[(triton.cdiv(count, TILE),)]
    launch(codes, scales, zeros, out, count, count // scales.numel(), zeros is not None, TILE, **options(1))
    return out


def group_sums(grad: Tensor, codes: Tensor, groups: int) -> Tensor:
    out, size = grad.new_empty(len(grad), groups, dtype=torch.float32), grad.shape[1] // groups
    fixed = group_tile(size)
    launch = sum_groups[(triton.cdiv(out.numel(), fixed["ROWS"]),)]
    launch(grad, codes, out, out.numel(), **fixed, **options(size))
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
