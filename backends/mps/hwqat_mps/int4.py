"""4-bit layers on torch's Metal int4 matmul."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from hwqat.plugin import QuantizedWeight, Scheme, fake_quantize_activations

# The packing does not check that a weight is made of whole tiles. Each group size is whole tiles wide.
ROW_TILE, INNER_TILES = 8, 2
SCHEMES = "w4a8", "w4a16", "q4_0"


def fits(scheme: Scheme, dtype: torch.dtype) -> bool:
    """Return whether the kernel fits. It takes scales in the input's dtype, and bf16 can't hold q4_0's."""
    holds_scales = dtype == torch.float32 or scheme.name != "q4_0"
    return scheme.name in SCHEMES and scheme.group_size in (32, 64, 128, 256) and holds_scales


def pack(weight: QuantizedWeight, scheme: Scheme, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    rows, width = weight.codes.shape
    group_size, below = width // weight.scales.shape[1], (0, 0, 0, -rows % ROW_TILE)
    # The kernel computes (nibble - 8) * scale + zero, and takes the even column in the high nibble.
    nibbles = (pad(weight.codes, below) + 8).to(torch.uint8)
    words = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], INNER_TILES)
    scales = pad(weight.scales.to(dtype), below).T
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()

    def linear(x: Tensor) -> Tensor:
        x = fake_quantize_activations(x, scheme, dtype)
        return torch._weight_int4pack_mm(x, words, group_size, scales_and_zeros)[:, :rows].contiguous()

    return linear
