"""MLX's packed codes: each row is one stream of bits, lowest first, in 32-bit words."""

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from torch import Tensor


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack (out, in) uint8 codes. compressed-tensors makes the same stream, of signed codes shifted up."""
    words: Tensor = pack_to_int32((codes.short() - (1 << bits - 1)).to(torch.int8), bits)
    return words.view(torch.uint32)


def unpack(words: Tensor, bits: int) -> Tensor:
    shape = torch.Size((len(words), words.shape[1] * 32 // bits))
    signed: Tensor = unpack_from_int32(words.view(torch.int32), bits, shape)
    return (signed.short() + (1 << bits - 1)).to(torch.uint8)
