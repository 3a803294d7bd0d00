"""Bytes in the bits of fp32 values, which must never be cast: torch 2.11's FSDP shards only floats."""

import torch
from torch import Tensor


def as_floats(octets: Tensor) -> Tensor:
    """Return a matrix of int8 or uint8 in the bits of fp32 values."""
    return torch.nn.functional.pad(octets, (0, -octets.shape[1] % 4)).contiguous().view(torch.float32)


def as_bytes(floats: Tensor, width: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    return floats.detach().view(dtype)[:, :width]
