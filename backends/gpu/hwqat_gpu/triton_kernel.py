"""One-pass fake quantization in Triton, equal to the last bit to hwqat/quant/reference.py."""

# Triton reads a kernel's annotations as its own types, and its decorator has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096  # elements for one program, unless a single group is longer
SCALE_TYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@triton.jit
def _clamp(x, low, high):
    # Unlike tl.clamp, this keeps NaN on every target, so that a diverged run still shows in its loss.
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def _nearest(x):
    # Adding 1.5 * 2^23 rounds ties to even. The clamp keeps the sum in range.
    return (_clamp(x, -512.0, 512.0) + 12582912.0) - 12582912.0


@triton.jit
def _round_to_bf16(x):
    # By hand, because a cast truncates under Triton's interpreter and rounds on a GPU.
    bits = x.to(tl.uint32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def fake_quantize_groups(
    source,
    target,
    groups,
    SIZE: tl.constexpr,
    HALF_RANGE: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Round ROWS of the `groups` runs of SIZE elements, each over its own range."""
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

    codes = _nearest(x * tl.div_rn(ones, scale))
    if ASYMMETRIC:
        zero = _clamp(-HALF_RANGE - _nearest(tl.div_rn(low, scale)), -HALF_RANGE, HALF_RANGE - 1)
        y = (_clamp(codes + zero, -HALF_RANGE, HALF_RANGE - 1) - zero) * scale
    else:
        y = _clamp(codes, -HALF_RANGE, HALF_RANGE - 1) * scale
    if target.dtype.element_ty == tl.bfloat16:
        y = _round_to_bf16(y)
    tl.store(target + offsets, y.to(target.dtype.element_ty), mask=inside)


def constants(size: int, bits: int, asymmetric: bool, scale_dtype: torch.dtype) -> dict[str, float | str]:
    """The compile-time arguments of `fake_quantize_groups`."""
    columns = 1 << (size - 1).bit_length()
    return {
        "SIZE": size,
        "HALF_RANGE": 2.0 ** (bits - 1),
        "ASYMMETRIC": asymmetric,
        "SCALE_TYPE": SCALE_TYPES[scale_dtype],
        "ROWS": max(1, TILE // columns),
        "COLUMNS": columns,
    }


def options(size: int) -> dict[str, int]:
    # A fused multiply-add would round once where the reference rounds twice.
    return {"num_warps": 8 if size <= TILE else 16, "enable_fp_fusion": False}


def fake_quantize(
    x: Tensor,
    *,
    dtype: torch.dtype,
    bits: int,
    group_size: int | None = None,
    scale_dtype: torch.dtype = torch.float32,
    asymmetric: bool = False,
) -> Tensor:
    x = x.contiguous()
    size = group_size or x.shape[-1]
    groups = x.numel() // size
    out = torch.empty_like(x, dtype=dtype)
    fixed = constants(size, bits, asymmetric, scale_dtype)
    grid = (-(-groups // int(fixed["ROWS"])),)
    fake_quantize_groups[grid](x, out, groups, **fixed, **options(size))
    return out
