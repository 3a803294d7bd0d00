"""Rounding activations in groups of a token's values, with the arithmetic of vLLM's kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from hwqat.grids.floats import E2M1, E4M3, power_of_two_below
from hwqat.grids.grid import divide
from hwqat.grids.scheme import Scheme

LEAST_FP8_SCALE = 1 / (448 * 512)
LEAST_MX_SCALE = 2.0**-126


def fake_quantize_groups(x: Tensor, scheme: Scheme, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Round (tokens, in) activations to the scheme's `input_groups`, and return their values.

    `scale` is NVFP4's stored one, a power of two by which each group's scale is multiplied before it is
    rounded to E4M3. None stands for 1.
    """
    assert scheme.input_groups is not None
    largest = group_maxima(x, scheme)
    groups = x.detach().float().reshape(len(largest), scheme.group_size or -1)
    return ROUNDINGS[scheme.input_groups](groups, largest, scale).view(x.shape).to(dtype)


def group_maxima(x: Tensor, scheme: Scheme) -> Tensor:
    """Return the largest magnitude in each group of (tokens, in) activations, as (groups, 1) in fp32."""
    return x.detach().reshape(-1, scheme.group_size or x.shape[-1]).abs().amax(-1, keepdim=True).float()


def _nvfp4(groups: Tensor, largest: Tensor, stored: Tensor | None) -> Tensor:
    whole = 1.0 if stored is None else stored.float()
    scales = E4M3.nearest(largest * (1 / E2M1.greatest) * whole) / whole
    inverses = torch.where(scales == 0, 0, scales.reciprocal())
    return E2M1.nearest(groups * inverses).mul_(scales)


def _mxfp4(groups: Tensor, largest: Tensor, _: Tensor | None) -> Tensor:
    # The exponent goes up once the largest value has reached 1.75 times a power of two.
    below = power_of_two_below(largest)
    scales = (torch.where(largest < 1.75 * below, below, 2 * below) / 4).clamp_(min=LEAST_MX_SCALE)
    return E2M1.nearest(groups / scales).mul_(scales)


def _fp8(groups: Tensor, largest: Tensor, _: Tensor | None) -> Tensor:
    scales = divide(largest, E4M3.greatest).clamp_(min=LEAST_FP8_SCALE)
    return E4M3.nearest(groups / scales).mul_(scales)


ROUNDINGS: dict[str, Callable[[Tensor, Tensor, Tensor | None], Tensor]] = {
    "nvfp4": _nvfp4,
    "mxfp4": _mxfp4,
    "fp8": _fp8,
}
