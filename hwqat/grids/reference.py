"""The one definition of each scheme, in plain torch. Every native kernel is held against it.

All arithmetic is fp32, in torchao's order: a code is `round(x * (1 / scale))`, with ties to even.
Dividing by the scale would flip some codes. Only for fp8 do torchao and compressed-tensors divide.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hwqat.grids.schemes import Scheme

MIN_SCALE = 2.0**-23  # torchao's floor, for groups of zeros; fp16 holds it too
# NVFP4 divides its E4M3 scales by one more for the whole layer. A fixed power of two keeps every weight
# exact in bf16, and suits the servers that fuse layers and need theirs equal. It holds weights up to 42.
NVFP4_GLOBAL_SCALE = 64.0
# By width: the bits of the fraction, the least normal value and the greatest value.
FLOAT_CODES = {4: (1, 1.0, 6.0), 8: (3, 2.0**-6, 448.0)}


@dataclass(frozen=True)
class QuantizedWeight:
    """`(codes - zero_points) * scales`, group by group."""

    codes: Tensor
    """(out, in): int8, or for float codes their values in bf16."""
    scales: Tensor
    """(out, groups), in the scheme's scale dtype. They may be negative."""
    zero_points: Tensor | None = None
    """(out, groups), int8, for asymmetric schemes only."""

    def to(self, device: torch.device) -> "QuantizedWeight":
        zero_points = None if self.zero_points is None else self.zero_points.to(device)
        return QuantizedWeight(self.codes.to(device), self.scales.to(device), zero_points)

    def equals(self, other: "QuantizedWeight") -> bool:
        pairs = (self.codes, other.codes), (self.scales, other.scales), (self.zero_points, other.zero_points)
        return all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)

    def rows(self, index: Tensor) -> "QuantizedWeight":
        zero_points = None if self.zero_points is None else self.zero_points[index]
        return QuantizedWeight(self.codes[index], self.scales[index], zero_points)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        groups = self.codes.reshape(*self.scales.shape, -1).float()
        if self.zero_points is not None:
            groups = groups - self.zero_points.unsqueeze(-1)
        return (groups * self.scales.float().unsqueeze(-1)).flatten(1).to(dtype)


@dataclass(frozen=True)
class QuantizedActivations:
    """(tokens, in) `codes` typed as a weight's, and fp32 `scales` and `zero_points` of (tokens, 1)."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor

    def to(self, device: torch.device) -> "QuantizedActivations":
        return QuantizedActivations(
            self.codes.to(device), self.scales.to(device), self.zero_points.to(device)
        )

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return ((self.codes.float() - self.zero_points) * self.scales).to(dtype)


def code_range(scheme: Scheme) -> tuple[float, float]:
    if scheme.codes == "float":
        return -FLOAT_CODES[scheme.weight_bits][2], FLOAT_CODES[scheme.weight_bits][2]
    return -(2 ** (scheme.weight_bits - 1)), 2 ** (scheme.weight_bits - 1) - 1


def nearest_codes(x: Tensor, scheme: Scheme, zero_points: Tensor | None = None) -> Tensor:
    """The codes, in fp32, of weights that have been divided by their scales."""
    if scheme.codes == "float":
        return _nearest_float(x, scheme.weight_bits)
    return (x.round() if zero_points is None else x.round().add_(zero_points)).clamp_(*code_range(scheme))


def storable_scales(scales: Tensor, scheme: Scheme) -> Tensor:
    """The nearest scales that the scheme can save, in fp32. None is zero."""
    if scheme.scales == "e4m3":
        return _nearest_float(scales * NVFP4_GLOBAL_SCALE, 8).clamp(min=2.0**-9) / NVFP4_GLOBAL_SCALE
    if scheme.scales == "e8m0":
        return _power_of_two_below(scales.clamp(min=MIN_SCALE) * 2**0.5)
    return scales.abs().clamp_(min=MIN_SCALE).copysign_(scales).to(scheme.scale_dtype).float()


def range_grid(groups: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor | None]:
    """The scales, not yet storable, and any zero points that span fp32 `groups` of (..., group size)."""
    low, high = code_range(scheme)
    if not scheme.symmetric:
        return _affine_grid(groups, low, high)
    if scheme.scales == "ggml" and scheme.weight_bits == 4:  # the extreme weight takes the extra code, -8
        return groups.gather(-1, groups.abs().argmax(-1, keepdim=True)).squeeze(-1) / low, None
    largest = groups.abs().amax(-1)
    if scheme.scales == "e8m0":
        return _power_of_two_below(largest) / 4, None
    return _divide(largest, high if scheme.scales == "ggml" else (high - low) / 2), None


def quantize_weight(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    """Round an (out, in) weight to the nearest codes, with scales from each group's range."""
    groups = _groups(weight, scheme)
    exact, zero_points = range_grid(groups, scheme)
    scales = storable_scales(exact, scheme)
    if scheme.scales != "ggml":
        return quantize_on_grid(weight, scheme, scales, scales, zero_points)
    # llama.cpp takes codes from the scale before it is rounded, and has its own ways with ties.
    x = groups * torch.where(exact == 0, 0, exact.reciprocal()).unsqueeze(-1)
    away = x.trunc() + (2 * x.frac()).trunc()
    codes = (x + 8.5).trunc().clamp(max=15) - 8 if scheme.weight_bits == 4 else away
    return QuantizedWeight(codes.to(torch.int8).flatten(1), exact.to(scheme.scale_dtype))


def quantize_on_grid(
    weight: Tensor, scheme: Scheme, steps: Tensor, scales: Tensor, zero_points: Tensor | None = None
) -> QuantizedWeight:
    """Take the codes in units of fp32 `steps`, to stand for multiples of the storable `scales`."""
    x = _in_units(_groups(weight, scheme), steps.unsqueeze(-1), scheme)
    codes = nearest_codes(x, scheme, None if zero_points is None else zero_points.unsqueeze(-1))
    return QuantizedWeight(
        codes.to(torch.int8 if scheme.codes == "int" else torch.bfloat16).flatten(1),
        scales.to(scheme.scale_dtype),
        None if zero_points is None else zero_points.to(torch.int8),
    )


def quantize_activations(x: Tensor, scheme: Scheme) -> QuantizedActivations:
    """Round (tokens, in) activations to 8 bits, each token over its own range, which always holds zero."""
    x = x.detach().float()
    if scheme.activations == "asymmetric":
        scales, zero_points = (part.unsqueeze(-1) for part in _affine_grid(x, -128, 127))
    else:
        steps = FLOAT_CODES[8][2] if scheme.activations == "fp8" else 127.5
        scales = _divide(x.abs().amax(-1, keepdim=True), steps).clamp(min=MIN_SCALE)
        zero_points = torch.zeros_like(scales)
    x = _in_units(x, scales, scheme)
    if scheme.activations == "fp8":
        return QuantizedActivations(_nearest_float(x, 8).bfloat16(), scales, zero_points)
    return QuantizedActivations(
        x.round_().add_(zero_points).clamp_(-128, 127).to(torch.int8), scales, zero_points
    )


def fake_quantize_weight(weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    return quantize_weight(weight, scheme).dequantize(dtype)


def fake_quantize_on_grid(
    weight: Tensor, steps: Tensor, scales: Tensor, scheme: Scheme, dtype: torch.dtype
) -> Tensor:
    return quantize_on_grid(weight, scheme, steps, scales).dequantize(dtype)


def fake_quantize_activations(x: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    return quantize_activations(x, scheme).dequantize(dtype) if scheme.activations else x.to(dtype)


def scale_gradient(grad: Tensor, weight: QuantizedWeight) -> Tensor:
    """From the gradient of the dequantized weight, in fp32: a weight is its code times its scale."""
    units = replace(weight, scales=torch.ones_like(weight.scales)).dequantize(torch.float32)
    return units.mul_(grad).view(*weight.scales.shape, -1).sum(-1)


def _groups(weight: Tensor, scheme: Scheme) -> Tensor:
    return weight.detach().float().reshape(len(weight), -1, scheme.group_size or weight.shape[1])


def _in_units(x: Tensor, scales: Tensor, scheme: Scheme) -> Tensor:
    return x / scales if scheme.name == "fp8" else x * scales.reciprocal()


def _affine_grid(x: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    least = x.amin(-1).clamp(max=0)
    scales = _divide(x.amax(-1).clamp(min=0) - least, high - low).clamp(min=MIN_SCALE)
    return scales, (low - (least / scales).round()).clamp(low, high)


def _divide(x: Tensor, by: float) -> Tensor:
    # CUDA divides by a Python number by multiplying with its reciprocal, which rounds differently.
    return x / torch.full_like(x, by)


def _power_of_two_below(x: Tensor) -> Tensor:
    return (x.contiguous().view(torch.int32) & 0x7F800000).view(torch.float32)


def _nearest_float(x: Tensor, bits: int) -> Tensor:
    """By arithmetic, because not every device has the float8 and float4 dtypes."""
    fraction_bits, least_normal, greatest = FLOAT_CODES[bits]
    x = x.clamp(-greatest, greatest)
    spacing = _power_of_two_below(x).clamp(min=least_normal) * 2.0**-fraction_bits
    return (x / spacing).round_().mul_(spacing)
