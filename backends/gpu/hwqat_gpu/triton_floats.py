"""Triton kernels for FP4 and FP8, equal to the last bit to hwqat/grids. Codes are their values, in bf16."""

# Triton reads a kernel's annotations as its own types, and its decorator has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import torch
import triton
import triton.language as tl
from torch import Tensor

from hwqat.plugin import QuantizedActivations, QuantizedWeight, Scheme
from hwqat_gpu.triton_kernel import TILE, clamp, group_tile, nearest, options, store, tile

LEAST_SCALES = {"nvfp4": 0.0, "mxfp4": 2.0**-126, "fp8": 1 / (448 * 512)}  # by `Scheme.input_groups`
LEAST_BY_TOKEN = 2.0**-23


@triton.jit
def power_of_two_below(x):
    return (x.to(tl.uint32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def nearest_float(x, BITS: tl.constexpr):
    """Round to E2M1 or E4M3. Not every GPU converts to those, so it is done by hand."""
    greatest: tl.constexpr = 6.0 if BITS == 4 else 448.0
    least_normal: tl.constexpr = 1.0 if BITS == 4 else 2.0**-6
    fraction: tl.constexpr = 0.5 if BITS == 4 else 0.125
    x = clamp(x, -greatest, greatest)
    step = tl.maximum(power_of_two_below(x), least_normal) * fraction
    return nearest(tl.div_rn(x, step)) * step


@triton.jit
def in_units(x, scale, BITS: tl.constexpr):
    """Return x over the scale. FP8 divides, and FP4 multiplies by the inverse, which for 0 is 0."""
    if BITS == 8:
        x = tl.div_rn(x, scale)
    else:
        x *= tl.where(scale == 0, 0.0, tl.div_rn(1.0, tl.where(scale == 0, 1.0, scale)))
    return x


@triton.jit
def round_float_inputs(
    source,
    target,
    stored,
    scales,
    groups,
    least,
    FORMAT: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Round ROWS of the `groups` runs of SIZE elements. With `scales`, `target` gets codes and not values."""
    group = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inner = tl.arange(0, COLUMNS)[None, :]
    at, inside = group * SIZE + inner, (group < groups) & (inner < SIZE)
    x = tl.load(source + at, mask=inside, other=0.0).to(tl.float32)
    largest = tl.max(tl.abs(x), 1, keep_dims=True)
    if FORMAT == "nvfp4":
        whole = tl.full((ROWS, 1), 1.0, tl.float32)
        if stored is not None:
            whole *= tl.load(stored)
        scale = tl.div_rn(nearest_float(largest * (1.0 / 6.0) * whole, 8), whole)
    elif FORMAT == "mxfp4":
        below = power_of_two_below(largest)
        scale = tl.maximum(tl.where(largest < 1.75 * below, below, 2.0 * below) * 0.25, least)
    else:
        scale = tl.maximum(tl.div_rn(largest, 448.0), least)
    bits: tl.constexpr = 8 if FORMAT == "fp8" else 4
    codes = nearest_float(in_units(x, scale, bits), bits)
    if scales is None:
        store(target + at, codes * scale, inside)
    else:
        store(target + at, codes, inside)
        store(scales + group, scale, group < groups)


@triton.jit
def floats_on_grid(source, steps, target, count, BITS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, mask=at < count, other=0.0).to(tl.float32)
    step = tl.load(steps + at // SIZE, mask=at < count, other=1.0)
    store(target + at, nearest_float(in_units(x, step, BITS), BITS), at < count)


def on_grid(weight: Tensor, steps: Tensor, scales: Tensor, *, scheme: Scheme) -> QuantizedWeight:
    codes, count = torch.empty_like(weight, dtype=torch.bfloat16), weight.numel()
    fixed = {"BITS": scheme.weight_bits, "SIZE": count // steps.numel(), "BLOCK": tile(count, TILE)}
    floats_on_grid[(triton.cdiv(count, fixed["BLOCK"]),)](weight, steps, codes, count, **fixed, **options(1))
    return QuantizedWeight(codes, scales.to(scheme.scale_dtype))


def fake_quantize_groups(x: Tensor, stored: Tensor | None, *, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    out, kind = torch.empty_like(x, dtype=dtype), str(scheme.input_groups)
    _launch(x, out, stored, None, scheme.group_size or x.shape[1], LEAST_SCALES[kind], kind)
    return out


def quantize_tokens(x: Tensor) -> QuantizedActivations:
    codes, scales = torch.empty_like(x, dtype=torch.bfloat16), x.new_empty(len(x), 1, dtype=torch.float32)
    _launch(x, codes, None, scales, x.shape[1], LEAST_BY_TOKEN, "fp8")
    return QuantizedActivations(codes, scales, torch.zeros_like(scales))


def _launch(
    x: Tensor, out: Tensor, stored: Tensor | None, scales: Tensor | None, size: int, least: float, kind: str
) -> None:
    fixed = group_tile(size, groups := x.numel() // size)
    launch = round_float_inputs[(triton.cdiv(groups, fixed["ROWS"]),)]
    launch(x, out, stored, scales, groups, least, kind, **fixed, **options(size))
