"""`quant.backward=int8`: the definition of a layer's two gradient matmuls in 8 bits.

A scale that varies along the summed dimension cannot be applied to an integer sum, so it is first folded
into the gradient. Values are then rounded down or up at random, in proportion, which leaves every result
unbiased. An element's random number is its row's plus its column's, modulo 1: uniform, and independent
of any other one, at the cost of two short vectors.
"""

import torch
from torch import Tensor

from hwqat.backend.hook_results import Matmul
from hwqat.grids.scheme import Scheme
from hwqat.grids.tensors import QuantizedActivations, QuantizedWeight

SCHEMES = "w4a8", "w8a8"
LIMIT = 127.0
TINY = 2.0**-100


def split_scales(weight: QuantizedWeight, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Factor the scales into fp32 (out, 1) and (out, groups), so that codes times the second reach 127."""
    scales = weight.scales.float()
    reach = scales.abs().amax(1, keepdim=True) * (2 ** (scheme.weight_bits - 1) / LIMIT)
    return reach, scales / reach


def int8_input_gradient(
    grad: Tensor, weight: QuantizedWeight, noise: Tensor, scheme: Scheme, matmul: Matmul | None = None
) -> Tensor:
    """Return `grad` (tokens, out) times the weight. `noise` has `tokens + 2 * out + in` uniform numbers.

    `matmul` multiplies two int8 matrices. Without it, fp32 does.
    """
    (out, width), (reach, ratios) = weight.codes.shape, split_scales(weight, scheme)
    by_token, by_output, by_row, by_input = noise.split([len(grad), out, out, width])
    codes, scales = _round_rows(grad.float() * reach.T, by_token, by_output)
    stretched = _dither(QuantizedWeight(weight.codes, ratios).dequantize(torch.float32), by_row, by_input)
    return ((matmul or _in_float)(codes, stretched) * scales).to(grad.dtype)


def int8_weight_gradient(
    grad: Tensor, x: QuantizedActivations, noise: Tensor, matmul: Matmul | None = None
) -> Tensor:
    """Return `grad.T @ x` in fp32, for (tokens, out) `grad`. `noise` has `tokens + out` uniform numbers."""
    by_token, by_output = noise.split(list(grad.shape))
    codes, scales = _round_rows((grad.float() * x.scales).T, by_output, by_token)
    offsets = (codes * x.zero_points.T).sum(1, keepdim=True)
    return ((matmul or _in_float)(codes, x.codes) - offsets) * scales


def _round_rows(x: Tensor, by_row: Tensor, by_column: Tensor) -> tuple[Tensor, Tensor]:
    largest = x.abs().amax(1, keepdim=True).clamp(min=TINY)
    scales = largest / torch.full_like(largest, LIMIT)
    return _dither(x * scales.reciprocal(), by_row, by_column), scales


def _dither(x: Tensor, by_row: Tensor, by_column: Tensor) -> Tensor:
    return (by_row.unsqueeze(1) + by_column).frac_().add_(x).clamp_(-LIMIT, LIMIT).floor_().to(torch.int8)


def _in_float(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()
