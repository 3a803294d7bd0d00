"""What the stand-ins for vendors' kernels share: refusing as they refuse, and reading packed words."""

import torch
from torch import Tensor


def require(condition: object, limit: str) -> None:
    if not condition:
        raise RuntimeError(f"The simulated kernel requires that {limit}")


def nibbles(words: Tensor) -> Tensor:
    """(rows, n) int32 words as (rows, 8n) values in 0..15, the lowest bits first."""
    return (words.unsqueeze(-1) >> torch.arange(0, 32, 4, dtype=torch.int32) & 15).flatten(1)
