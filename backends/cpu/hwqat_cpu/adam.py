"""The kernel of `adam.c`."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from hwqat.plugin import AdamStep, Moment
from hwqat_cpu.library import Library, require

MOST = 256  # weights in a block


def adam_step(
    library: Library, weight: Tensor, grad: Tensor, first: Moment, second: Moment, step: AdamStep
) -> None:
    count, dtype = weight.numel(), weight.dtype
    require(dtype in (torch.float32, torch.bfloat16), "fp32 or bf16 weights")
    require((grad.shape, grad.dtype) == (weight.shape, dtype), "a gradient like the weight")
    size = MOST if first.scales is None else count // len(first.scales)
    require(0 < size <= MOST and size % 16 == 0, f"blocks of up to {MOST} weights, which 16 divides")
    moments = *_fields(first, weight, size), *_fields(second, weight, size)
    seed = int(torch.randint(1 << 32, ())) if dtype == torch.bfloat16 else 0
    decay = (1 - step.lr * step.weight_decay, 0.0) if step.decoupled else (1.0, step.weight_decay)
    rate = step.lr / (1 - step.betas[0] ** step.number)
    correction = (1 - step.betas[1] ** step.number) ** -0.5
    numbers = map(float, (*decay, *step.betas, rate, correction, step.eps))
    library.call("adam", weight, grad, *moments, count, size, dtype, seed, *numbers)


def _fields(moment: Moment, weight: Tensor, size: int) -> tuple[Any, ...]:
    codes, scales, count = moment.codes, moment.scales, weight.numel()
    if scales is None:
        require((codes.numel(), codes.dtype) == (count, weight.dtype), "a moment like the weight")
        return codes, None, None, None, 0, 0.0
    require(len(moment.levels) in (16, 256), "16 or 256 levels")
    bits = 4 if len(moment.levels) == 16 else 8
    require((codes.numel() * 8, codes.dtype) == (count * bits, torch.uint8), "a code for each weight")
    require((scales.numel() * size, scales.dtype) == (count, torch.float32), "an fp32 scale for each block")
    levels, nearest, top = _codebook(moment.levels)
    return codes, scales, levels, nearest, bits, top


@cache
def _codebook(levels: tuple[float, ...]) -> tuple[Tensor, Tensor, float]:
    """Return each byte's values, a table that finds a value's code in one look-up, and the largest level.

    The table has an entry for each run of floats that share their upper 16 bits. Such a run is so short that
    at most one border between two levels lies in it.
    """
    rising = sorted(set(levels))
    ordered, codes = torch.tensor(rising), torch.tensor([*map(levels.index, rising)], dtype=torch.int32)
    borders = (ordered[:-1] + ordered[1:]) / 2
    starts = torch.arange(1 << 16, dtype=torch.int32) << 16
    ends = (bits.view(torch.float32).nan_to_num() for bits in (starts, starts | 0xFFFF))
    first, last = (torch.bucketize(end, borders, right=True) for end in ends)
    last = torch.where((starts >> 23 & 255) == 255, first, last)  # infinities and NaNs
    require(bool(((first - last).abs() <= 1).all()), "levels that differ within the first 8 bits")
    border = borders[torch.minimum(first, last).clamp(max=len(borders) - 1)]
    # A value on a border takes the higher level, which below zero is the one before it.
    place = (border.view(torch.int32) + (last < first).int()) & 0xFFFF
    by_byte = torch.tensor(levels)
    by_byte = torch.cartesian_prod(by_byte, by_byte).contiguous() if len(levels) == 16 else by_byte
    return by_byte, place << 16 | codes[last] << 8 | codes[first], float(rising[-1])
