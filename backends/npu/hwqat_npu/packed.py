"""Packed layers on Ascend's quantized matmuls, within the limits documented for Atlas A2 and A3."""

from collections.abc import Callable
from functools import partial

import torch
import torch_npu
from torch import Tensor

from hwqat.plugin import (
    QuantizedWeight,
    QuantKernels,
    Scheme,
    fake_quantize_activations,
    quantize_activations,
)

MAX_WIDTH = 65535  # of either dimension of a weight, which rules out the head of a large vocabulary


def kernels(scheme: Scheme, in_features: int, out_features: int, dtype: torch.dtype) -> QuantKernels | None:
    if dtype != torch.bfloat16 or max(in_features, out_features) > MAX_WIDTH:
        return None
    if scheme.name in ("w4a16", "w4a8") and (scheme.group_size or 1) % 32 == 0 and out_features % 8 == 0:
        return QuantKernels(name="reference + packed int4", packed_linear=partial(_int4, scheme=scheme))
    if scheme.name == "w8a8" and not scheme.group_size:
        return QuantKernels(name="reference + packed int8", packed_linear=partial(_int8, scheme=scheme))
    return None


def _int4(weight: QuantizedWeight, scheme: Scheme) -> Callable[[Tensor], Tensor]:
    words = torch_npu.npu_convert_weight_to_int4pack(weight.codes.T.contiguous().int())
    scales = weight.scales.bfloat16().T.contiguous()
    # A group must be shorter than the row. One that fills it is per-channel, which size 0 selects.
    group_size = len(words) // len(scales) if len(scales) > 1 else 0

    def linear(x: Tensor) -> Tensor:
        # The kernel computes (code + offset) * scale, so an offset is a negated zero point. Ours is 0.
        x = fake_quantize_activations(x, scheme, x.dtype)
        y: Tensor = torch_npu.npu_weight_quant_batchmatmul(x, words, scales, antiquant_group_size=group_size)
        return y

    return linear


def _int8(weight: QuantizedWeight, scheme: Scheme) -> Callable[[Tensor], Tensor]:
    codes, scales = weight.codes.T.contiguous(), weight.scales.float().flatten()

    def linear(x: Tensor) -> Tensor:
        # npu_dynamic_quant would give other codes: it divides the range by 127, and the scheme by 127.5.
        tokens = quantize_activations(x, scheme)
        y: Tensor = torch_npu.npu_quant_matmul(
            tokens.codes, codes, scales, pertoken_scale=tokens.scales.flatten(), output_dtype=x.dtype
        )
        return y

    return linear
