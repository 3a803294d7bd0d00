"""torch's int8 matmul, and `w8a8` layers on it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from hwqat.plugin import QuantizedWeight, Scheme
from hwqat_gpu.input_rounding import InputRounding

TOKEN_TILE = 32  # on CUDA, _int_mm refuses 16 rows or fewer
MAX_DEPTH = 1 << 16  # so that a sum fits in 32 bits


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply two int8 matrices of any size, and return the product in fp32."""
    (rows, depth), columns = a.shape, b.shape[1]
    if depth > MAX_DEPTH:
        return matmul(a[:, :MAX_DEPTH], b[:MAX_DEPTH]) + matmul(a[:, MAX_DEPTH:], b[MAX_DEPTH:])
    a = pad(a, (0, -depth % 8, 0, -rows % TOKEN_TILE)).contiguous()
    b = pad(b.T, (0, -depth % 8, 0, -columns % 8)).contiguous().T
    return torch._int_mm(a, b)[:rows, :columns].float()


def fits(scheme: Scheme, in_features: int, out_features: int) -> bool:
    return scheme.name == "w8a8" and not scheme.group_size and in_features % 8 == out_features % 8 == 0


def pack(weight: QuantizedWeight, inputs: InputRounding) -> Callable[[Tensor], Tensor]:
    codes, scales = weight.codes.contiguous().T, weight.scales.float().T

    def linear(x: Tensor) -> Tensor:
        tokens = inputs.codes(x)
        sums = torch._int_mm(pad(tokens.codes, (0, 0, 0, -len(x) % TOKEN_TILE)), codes)[: len(x)]
        return (sums * tokens.scales * scales).to(x.dtype)

    return linear
