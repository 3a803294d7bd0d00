"""4-bit layers on the XPU's int4 matmul."""

from collections.abc import Callable

import torch
from torch import Tensor

from hwqat.plugin import QuantizedWeight, Scheme
from hwqat_gpu.input_rounding import InputRounding

ZERO_POINT, INNER_TILES = 8, 8


def fits(scheme: Scheme, dtype: torch.dtype) -> bool:
    group_fits = scheme.group_size is not None and scheme.group_size % 32 == 0
    return scheme.name in ("w4a8", "w4a16") and group_fits and dtype == torch.bfloat16


def pack(weight: QuantizedWeight, inputs: InputRounding) -> Callable[[Tensor], Tensor]:
    # The kernel computes (nibble - zero) * scale. Unlike CUDA's, it takes the even column in the low nibble.
    nibbles = (weight.codes + ZERO_POINT).to(torch.uint8)
    words = torch._convert_weight_to_int4pack(nibbles[:, 1::2] << 4 | nibbles[:, ::2], INNER_TILES)
    scales = weight.scales.bfloat16().T.contiguous()
    zeros = torch.full_like(scales, ZERO_POINT, dtype=torch.int8)
    group_size = weight.codes.shape[1] // len(scales)

    def linear(x: Tensor) -> Tensor:
        x = inputs.values(x)
        return torch._weight_int4pack_mm_with_scales_and_zeros(x, words, group_size, scales, zeros)

    return linear
