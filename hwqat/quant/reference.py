"""The one definition of each scheme, in plain torch. Every native kernel is held against it.

All arithmetic is fp32, in torchao's order: a code is `round(x * (1 / scale))`, with ties to even.
Dividing by the scale would flip some codes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hwqat.quant.schemes import Scheme

MIN_SCALE = 2.0**-23  # torchao's floor, for groups of zeros; fp16 holds it too


@dataclass(frozen=True)
class QuantizedWeight:
    """int8 `codes` of shape (out, in), and `scales` of shape (out, groups) in the scheme's scale dtype."""

    codes: Tensor
    scales: Tensor

    def to(self, device: torch.device) -> "QuantizedWeight":
        return QuantizedWeight(self.codes.to(device), self.scales.to(device))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        groups = self.codes.reshape(*self.scales.shape, -1).float()
        return (groups * self.scales.float().unsqueeze(-1)).flatten(1).to(dtype)


@dataclass(frozen=True)
class QuantizedActivations:
    """int8 `codes` of shape (tokens, in), and fp32 `scales` and `zero_points` of shape (tokens, 1)."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return ((self.codes.float() - self.zero_points) * self.scales).to(dtype)


def quantize_weight(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    """Round an (out, in) weight to the nearest codes."""
    rows, width = weight.shape
    groups = weight.detach().float().reshape(rows, -1, scheme.group_size or width)
    half_range = 2 ** (scheme.weight_bits - 1)
    scales = _scale(groups.abs().amax(-1), half_range - 0.5).to(scheme.scale_dtype)
    codes = (groups * scales.float().reciprocal().unsqueeze(-1)).round_().clamp_(-half_range, half_range - 1)
    return QuantizedWeight(codes.to(torch.int8).reshape(rows, width), scales)


def quantize_activations(x: Tensor, scheme: Scheme) -> QuantizedActivations:
    """Round (tokens, in) activations to int8, each token over its own range, which always holds zero."""
    x = x.detach().float()
    if scheme.activations == "symmetric":
        scales = _scale(x.abs().amax(-1, keepdim=True), 127.5)
        zero_points = torch.zeros_like(scales)
    else:
        low = x.amin(-1, keepdim=True).clamp(max=0)
        scales = _scale(x.amax(-1, keepdim=True).clamp(min=0) - low, 255)
        zero_points = (-128 - (low / scales).round()).clamp(-128, 127)
    codes = (x * scales.reciprocal()).round_().add_(zero_points).clamp_(-128, 127)
    return QuantizedActivations(codes.to(torch.int8), scales, zero_points)


def fake_quantize_weight(weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    return quantize_weight(weight, scheme).dequantize(dtype)


def fake_quantize_activations(x: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    return quantize_activations(x, scheme).dequantize(dtype) if scheme.activations else x.to(dtype)


def _scale(span: Tensor, steps: float) -> Tensor:
    # CUDA divides by a Python number by multiplying with its reciprocal, which rounds differently.
    return (span / torch.full_like(span, steps)).clamp(min=MIN_SCALE)
