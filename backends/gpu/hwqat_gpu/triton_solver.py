"""Calibration's kernels in Triton. Each call is one launch, and none makes the host wait."""

# Triton reads a kernel's annotations as its own types, and its decorator has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import torch
import triton
import triton.language as tl
from torch import Tensor

from hwqat_gpu.triton_kernel import ROOM, bf16_dot, options, tile
from hwqat_gpu.triton_levels import Levels, level_arguments, nearest_level


@triton.jit
def add_tile_products(
    sums, a, b, weights, tokens, height, width, GRAM: tl.constexpr, SIDE: tl.constexpr, DEPTH: tl.constexpr
):
    """Add to a square of the sums, DEPTH tokens at a time."""
    if GRAM and tl.program_id(0) > tl.program_id(1):
        return
    row = tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    column = tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    in_rows, in_columns = row < height, column < width
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, tokens, DEPTH):
        token = (start + tl.arange(0, DEPTH)).to(tl.int64)[:, None]
        inside = token < tokens
        share = tl.load(weights + token, mask=inside, other=0.0)
        left = tl.load(a + token * height + row[None, :], mask=inside & in_rows[None, :], other=0.0)
        right = tl.load(b + token * width + column[None, :], mask=inside & in_columns[None, :], other=0.0)
        if GRAM:  # both sides then round alike, which keeps the matrix positive semi-definite
            share = tl.sqrt(share)
            left = left.to(tl.float32) * share
        total = bf16_dot(tl.trans(left), right.to(tl.float32) * share, total)
    places, wanted = sums + row[:, None] * width + column[None, :], in_rows[:, None] & in_columns[None, :]
    tl.store(places, tl.load(places, mask=wanted) + total, mask=wanted)


@triton.jit
def sum_residuals(
    weights,
    importance,
    scales,
    zeros,
    sums,
    candidates,
    groups,
    groups_a_matrix,
    groups_a_row,
    table,
    low,
    high,
    TABLE_BITS: tl.constexpr,
    SIZE: tl.constexpr,
    FIT: tl.constexpr,
    CANDIDATES: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Try every candidate on GROUPS of the `groups` runs of SIZE weights, which stay in the cache."""
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[None, :, None]
    weights += group * SIZE
    importance += (group // groups_a_matrix * groups_a_row + group % groups_a_row) * SIZE
    stride = tl.full((), 1, tl.int64) * candidates * groups
    for first in range(0, candidates, CANDIDATES):
        candidate = (first + tl.arange(0, CANDIDATES)).to(tl.int64)[:, None, None]
        at, wanted = candidate * groups + group, (candidate < candidates) & (group < groups)
        inverse = tl.div_rn(1.0, tl.load(scales + at, mask=wanted, other=1.0))
        if zeros is not None:
            zero = tl.load(zeros + at, mask=wanted, other=0.0)
        squares = tl.zeros((CANDIDATES, GROUPS, 1), tl.float32)
        products, code_squares, residuals, codes = squares, squares, squares, squares
        for start in range(0, SIZE, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, None, :]
            inside = (group < groups) & (column < SIZE)
            share = tl.load(importance + column, mask=inside, other=0.0)
            units = tl.load(weights + column, mask=inside, other=0.0) * inverse
            if zeros is not None:
                units += zero
            code = nearest_level(units, table, low, high, TABLE_BITS)
            residual = units - code
            weighted = residual * share
            squares += tl.sum(weighted * residual, 2, keep_dims=True)
            if FIT:
                weighted_code = code * share
                products += tl.sum(weighted * code, 2, keep_dims=True)
                code_squares += tl.sum(weighted_code * code, 2, keep_dims=True)
                residuals += tl.sum(weighted, 2, keep_dims=True)
                codes += tl.sum(weighted_code, 2, keep_dims=True)
        tl.store(sums + at, squares, mask=wanted)
        if FIT:
            tl.store(sums + at + stride, products, mask=wanted)
            tl.store(sums + at + 2 * stride, code_squares, mask=wanted)
            tl.store(sums + at + 3 * stride, residuals, mask=wanted)
            tl.store(sums + at + 4 * stride, codes, mask=wanted)


@triton.jit
def round_inputs_in_turn(
    target,
    moved,
    feed,
    scales,
    zeros,
    errors,
    matrices,
    inputs,
    outputs,
    table,
    low,
    high,
    TABLE_BITS: tl.constexpr,
    MATRICES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    """Round every input's weights for OUTPUTS of the outputs, whose errors stay in registers."""
    matrix = tl.program_id(1).to(tl.int64) * MATRICES + tl.arange(0, MATRICES)[:, None, None]
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, None, :]
    source = tl.arange(0, INPUTS)[None, :, None]
    at, inside = matrix * inputs * outputs + output, (matrix < matrices) & (output < outputs)
    feed += tl.minimum(matrix, matrices - 1) * inputs * inputs + source
    found = tl.zeros((MATRICES, INPUTS, OUTPUTS), tl.float32)
    for j in range(inputs):
        gain = tl.sum(tl.load(feed, mask=source < j, other=0.0) * found, 1, keep_dims=True)
        x = tl.load(moved + at, mask=inside, other=0.0) + gain
        scale = tl.load(scales + at, mask=inside, other=1.0)
        units = x * tl.div_rn(1.0, scale)
        if zeros is None:
            code = nearest_level(units, table, low, high, TABLE_BITS)
        else:
            zero = tl.load(zeros + at, mask=inside, other=0.0)
            code = nearest_level(units + zero, table, low, high, TABLE_BITS) - zero
        error = tl.load(target + at, mask=inside, other=0.0) - code * scale
        found = tl.where(source == j, error, found)
        # Several threads hold each value of `moved`, and all must have read it before one writes it.
        tl.debug_barrier()
        tl.store(moved + at, x, mask=inside)
        at += outputs
        feed += inputs
    places = errors + (matrix * inputs + source) * outputs + output
    tl.store(places, found, mask=inside & (source < inputs))


def add_products(sums: Tensor, a: Tensor | None, b: Tensor, weights: Tensor) -> None:
    (height, width), tokens = sums.shape, len(b)
    side, depth = tile(max(height, width), 128, 512), tile(tokens, 32, 512)
    launch = add_tile_products[triton.cdiv(width, side), triton.cdiv(height, side)]
    launch(
        sums, b if a is None else a, b, weights, tokens, height, width, a is None, side, depth, num_warps=8
    )


def residual_sums(
    groups: Tensor, importance: Tensor, scales: Tensor, zeros: Tensor | None, levels: Levels, fit: bool
) -> Tensor:
    sums, count, size = scales.new_empty(5 if fit else 1, *scales.shape), scales[0].numel(), groups.shape[2]
    columns = min(triton.next_power_of_2(size), 2048)
    together = tile(count, 2048 // columns, ROOM // columns)
    candidates = tile(len(scales), 1, ROOM // (together * columns))
    sum_residuals[(triton.cdiv(count, together),)](
        *(groups, importance, scales, zeros, sums),
        *(len(scales), count, count // len(importance), groups.shape[1]),
        **level_arguments(levels, groups.device),
        SIZE=size,
        FIT=fit,
        CANDIDATES=candidates,
        GROUPS=together,
        COLUMNS=columns,
        **options(1),
    )
    return sums


def round_columns(
    target: Tensor, moved: Tensor, feed: Tensor, scales: Tensor, zeros: Tensor | None, levels: Levels
) -> Tensor:
    errors, (matrices, inputs, outputs) = torch.empty_like(target), target.shape
    height = triton.next_power_of_2(inputs)
    width = tile(outputs, 32, ROOM // height)
    together = tile(matrices, 1, ROOM // (height * width))
    round_inputs_in_turn[triton.cdiv(outputs, width), triton.cdiv(matrices, together)](
        *(target, moved, feed, scales, zeros, errors, *target.shape),
        **level_arguments(levels, target.device),
        MATRICES=together,
        INPUTS=height,
        OUTPUTS=width,
        **options(1),
    )
    return errors
