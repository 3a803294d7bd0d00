"""One-pass quantization in Triton, equal to the last bit to hwqat/grids."""

# Triton reads a kernel's annotations as its own types, and its decorator has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096  # elements for one program, unless a single group is longer
ROOM = 1 << 17  # and under Triton's interpreter
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
SCALE_TYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@triton.jit
def clamp(x, low, high):
    # Unlike tl.clamp, this keeps NaN on every target, so that a diverged run still shows in its loss.
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def nearest(x):
    # Adding 1.5 * 2^23 rounds ties to even. The clamp keeps the sum in range.
    return (clamp(x, -512.0, 512.0) + 12582912.0) - 12582912.0


@triton.jit
def _round_to_bf16(x):
    # By hand, because a cast truncates under Triton's interpreter and rounds on a GPU.
    bits = x.to(tl.uint32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def bf16_dot(a, b, total):
    """Add the product of two tiles, each rounded to bf16, to an fp32 total."""
    if INTERPRETED:  # the interpreter would multiply bf16's bits as integers
        total = tl.dot(_round_to_bf16(a.to(tl.float32)), _round_to_bf16(b.to(tl.float32)), total)
    else:
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    return total


@triton.jit
def store(pointers, x, inside):
    if pointers.dtype.element_ty == tl.bfloat16:
        x = _round_to_bf16(x)
    tl.store(pointers, x.to(pointers.dtype.element_ty), mask=inside)


@triton.jit
def quantize_groups(
    source,
    target,
    scales,
    zeros,
    groups,
    SIZE: tl.constexpr,
    HALF_RANGE: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Round ROWS of the `groups` runs of SIZE elements, each over its own range.

    An int8 `target` gets the codes, and `scales` and `zeros` the grid. Any other gets the rounded values.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets, inside = rows * SIZE + columns, (rows < groups) & (columns < SIZE)
    x = tl.load(source + offsets, mask=inside, other=0.0).to(tl.float32)  # every range holds zero anyway

    ones = tl.full((ROWS, 1), 1.0, tl.float32)
    if ASYMMETRIC:
        low = tl.minimum(tl.min(x, 1, keep_dims=True), 0.0)
        span, steps = tl.maximum(tl.max(x, 1, keep_dims=True), 0.0) - low, 2 * HALF_RANGE - 1
    else:
        span, steps = tl.max(tl.abs(x), 1, keep_dims=True), HALF_RANGE - 0.5
    # The / operator is approximate on NVIDIA GPUs.
    scale = tl.maximum(tl.div_rn(span, ones * steps), 2.0**-23)
    if SCALE_TYPE == "bf16":
        scale = _round_to_bf16(scale)
    elif SCALE_TYPE == "fp16":
        scale = scale.to(tl.float16).to(tl.float32)

    codes = nearest(x * tl.div_rn(ones, scale))
    zero = ones * 0.0
    if ASYMMETRIC:
        zero = clamp(-HALF_RANGE - nearest(tl.div_rn(low, scale)), -HALF_RANGE, HALF_RANGE - 1)
    codes = clamp(codes + zero, -HALF_RANGE, HALF_RANGE - 1)
    if target.dtype.element_ty == tl.int8:
        store(target + offsets, codes, inside)
        # tl.max passes over a NaN, and an integer cannot hold one, so the scale has to.
        store(scales + rows, scale + tl.sum(x * 0.0, 1, keep_dims=True), rows < groups)
        store(zeros + rows, zero, rows < groups)
    else:
        store(target + offsets, (codes - zero) * scale, inside)


def tile(count: int, on_gpu: int, most: int = ROOM) -> int:
    """Return how many of `count` things one program takes.

    The interpreter's time goes by the operation more than by the element, so there it is up to `most`.
    """
    return max(1, min(1 << (count - 1).bit_length(), most) if INTERPRETED else on_gpu)


def group_tile(size: int, groups: int) -> dict[str, int]:
    """Return how one program covers groups of that size."""
    columns = 1 << (size - 1).bit_length()
    return {"SIZE": size, "ROWS": tile(groups, TILE // columns, ROOM // columns), "COLUMNS": columns}


def constants(
    size: int, bits: int, asymmetric: bool, scale_dtype: torch.dtype, groups: int
) -> dict[str, float | str]:
    """Return the compile-time arguments of `quantize_groups`."""
    form: dict[str, float | str] = {"HALF_RANGE": 2.0 ** (bits - 1), "ASYMMETRIC": asymmetric}
    return {**group_tile(size, groups), **form, "SCALE_TYPE": SCALE_TYPES[scale_dtype]}


def options(size: int) -> dict[str, int]:
    # A fused multiply-add would round once where the reference rounds twice.
    return {"num_warps": 8 if size <= TILE else 16, "enable_fp_fusion": False}


def fake_quantize(x: Tensor, *, dtype: torch.dtype, **form: Any) -> Tensor:
    out = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
    _launch(x, out, None, None, **form)
    return out


def quantize(x: Tensor, **form: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, and in fp32 the (rows, groups) scales and zero points."""
    groups = x.shape[1] // (form.get("group_size") or x.shape[1])
    codes = x.new_empty(x.shape, dtype=torch.int8)
    scales, zeros = (x.new_empty(len(x), groups, dtype=torch.float32) for _ in range(2))
    _launch(x, codes, scales, zeros, **form)
    return codes, scales, zeros


def _launch(
    x: Tensor,
    *outputs: Tensor | None,
    bits: int,
    group_size: int | None = None,
    scale_dtype: torch.dtype = torch.float32,
    asymmetric: bool = False,
) -> None:
    size = group_size or x.shape[-1]
    groups = x.numel() // size
    fixed = constants(size, bits, asymmetric, scale_dtype, groups)
    launch = quantize_groups[(triton.cdiv(groups, int(fixed["ROWS"])),)]
    launch(x.contiguous(), *outputs, groups, **fixed, **options(size))
