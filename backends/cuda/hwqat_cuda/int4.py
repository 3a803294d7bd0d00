"""4-bit layers on torch's tensor-core int4 matmul."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from hwqat.plugin import QuantizedWeight, Scheme
from hwqat_gpu.input_rounding import InputRounding

# The padding that torchao gives this kernel. Rows come in tiles of 8 on NVIDIA and 16 on AMD.
WIDTH_TILE, ROW_TILE, INNER_TILES = 1024, 16, 8


def fits(scheme: Scheme, dtype: torch.dtype) -> bool:
    group_fits = scheme.group_size in (32, 64, 128, 256)
    return scheme.name in ("w4a8", "w4a16") and group_fits and dtype == torch.bfloat16


def pack(weight: QuantizedWeight, inputs: InputRounding) -> Callable[[Tensor], Tensor]:
    rows, width = weight.codes.shape
    group_size = width // weight.scales.shape[1]
    more_rows, more_width = -rows % ROW_TILE, -width % WIDTH_TILE
    # The kernel computes (nibble - 8) * scale + zero, and takes the even column in the high nibble.
    nibbles = (pad(weight.codes, (0, more_width, 0, more_rows)) + 8).to(torch.uint8)
    words = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], INNER_TILES)
    scales = pad(weight.scales.bfloat16(), (0, more_width // group_size, 0, more_rows)).T
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()

    def linear(x: Tensor) -> Tensor:
        x = pad(inputs.values(x), (0, more_width))
        return torch._weight_int4pack_mm(x, words, group_size, scales_and_zeros)[:, :rows].contiguous()

    return linear
