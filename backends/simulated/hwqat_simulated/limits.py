"""What the stand-ins for vendors' kernels share: refusing as they refuse, and reading packed words."""

import torch
from torch import Tensor


def require(condition: object, limit: str) -> None:
    if not condition:
        raise RuntimeError(f"The simulated kernel requires that {limit}")


def nibbles(words: Tensor) -> Tensor:
    """Unpack (rows, n) int32 words into (rows, 8n) values in 0..15, the lowest bits first."""
    return (words.unsqueeze(-1) >> torch.arange(0, 32, 4, dtype=torch.int32) & 15).flatten(1)


def require_byte_matrix(pairs: Tensor, inner_tiles: int) -> None:
    require(pairs.dim() == 2 and pairs.dtype == torch.uint8, "the weight is 2-D uint8")
    require(inner_tiles in (2, 4, 8), "innerKTiles is 2, 4 or 8")


def tiled_int4pack(pairs: Tensor, inner_tiles: int) -> Tensor:
    """Pack into the shape that CUDA and MPS give. The order within it is their secret, and not reproduced."""
    require_byte_matrix(pairs, inner_tiles)
    rows, width = len(pairs), pairs.shape[1] * 2
    # On MPS the real one would write past the end of its result.
    require(rows % 8 == width % (16 * inner_tiles) == 0, "the weight is made of whole tiles")
    even_column_low = (pairs >> 4 | pairs << 4).contiguous()
    return even_column_low.view(torch.int32).reshape(rows // 8, -1, 32, inner_tiles // 2)


def tiled_int4_mm(x: Tensor, words: Tensor, group_size: int, params: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply by what `tiled_int4pack` made, expanded in `dtype`. `params` are the scales and zeros."""
    require(x.dim() == 2 and x.is_contiguous(), "x is contiguous and 2-D")
    require(words.dim() == 4 and words.dtype == torch.int32, "the weight is 4-D int32")
    require(group_size in (32, 64, 128, 256), "the group size is 32, 64, 128 or 256")
    rows, groups = len(words) * 8, x.shape[1] // group_size
    require(params.shape == (groups, rows, 2), "scales and zeros are (K / g, N, 2)")
    # On MPS the real one would read their bytes as if they were.
    require(params.dtype == x.dtype and params.is_contiguous(), "they are contiguous and like x")
    scales, zeros = params.to(dtype).permute(2, 1, 0).unsqueeze(-1)
    weight = (nibbles(words.reshape(rows, -1)).reshape(rows, groups, group_size) - 8) * scales + zeros
    return torch.mm(x.float(), weight.flatten(1).float().T).to(x.dtype)
