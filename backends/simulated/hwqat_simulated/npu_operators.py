"""Stand-ins for torch_npu's quantized matmuls, with the limits that it documents for Atlas A2 and A3.

Their parameters are those of torch-npu 2.13.0. Using one that is not simulated is an error.
"""

import torch
from torch import Tensor

from hwqat_simulated.limits import nibbles, require

MAX_WIDTH = 65535
HALF = (torch.float16, torch.bfloat16)


def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    require(weight.dim() == 2 and weight.dtype == torch.int32, "the weight is 2-D int32")
    require(weight.is_contiguous(), "the weight is contiguous")
    require(weight.shape[1] % 8 == 0, "the last dimension is a multiple of 8")
    require(weight.min() >= -8 and weight.max() <= 7, "the values are in -8..7")
    low = (weight & 15).to(torch.uint8)
    return (low[:, 1::2] << 4 | low[:, ::2]).view(torch.int32)


def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: int | None = None,
) -> Tensor:
    """Return x @ ((weight + offset) * scale), for a (K, N) weight of int8, or of int4 packed in int32."""
    _not_simulated(quant_scale, quant_offset, bias, weight_dtype)
    require(x.dim() == 2 and x.dtype in HALF and x.numel(), "x is 2-D fp16 or bf16, and not empty")
    is_integer = weight.dtype in (torch.int8, torch.int32)
    require(weight.dim() == 2 and is_integer, "the weight is 2-D int8 or int32")
    if weight.dtype == torch.int32:
        unsigned = nibbles(weight) if weight.is_contiguous() else nibbles(weight.T).T
        weight = (unsigned ^ 8) - 8
    (k, n), size = weight.shape, antiquant_group_size
    require(x.shape[1] == k, "x and the weight agree on K")
    require(max(k, n) <= MAX_WIDTH, f"K and N are at most {MAX_WIDTH}")
    require(size == 0 or (size % 32 == 0 and 32 <= size < k), "the group size is a multiple of 32 below K")
    shapes = [(-(-k // size), n)] if size else [(1,), (n,), (1, n)]
    offset = torch.zeros_like(antiquant_scale) if antiquant_offset is None else antiquant_offset
    require(antiquant_scale.shape in shapes, f"the scale's shape is one of {shapes}")
    require(offset.shape == antiquant_scale.shape, "the offset has the scale's shape")
    require(offset.dtype == antiquant_scale.dtype == x.dtype, "the scale and offset have x's dtype")
    scale, offset = (t.repeat_interleave(size, 0)[:k] if size else t for t in (antiquant_scale, offset))
    return (x.float() @ ((weight + offset) * scale).float()).to(x.dtype)


def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    pertoken_scale_dtype: int | None = None,
    scale_dtype: int | None = None,
    group_sizes: list[int] | None = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    """Return (x1 @ x2) * scale * pertoken_scale, for 2-D int8 operands and a float result."""
    _not_simulated(offset, bias, x1_dtype, x2_dtype, pertoken_scale_dtype, scale_dtype, group_sizes, y_scale)
    require(output_dtype in HALF, "output_dtype is fp16 or bf16; the real default is int8")
    require(x1.dim() == x2.dim() == 2 and x1.dtype == x2.dtype == torch.int8, "both operands are 2-D int8")
    require(x1.numel() and x2.numel(), "neither operand is empty")
    require(max(x1.shape[1], x2.shape[1]) <= MAX_WIDTH, f"the last dimensions are at most {MAX_WIDTH}")
    require(scale.shape in [(1,), (x2.shape[1],)], "the scale is (1,) or (N,)")
    both_bf16 = scale.dtype == output_dtype == torch.bfloat16
    require(scale.dtype == torch.float32 or both_bf16, "the scale is fp32, or bf16 for a bf16 result")
    y = torch._int_mm(x1, x2) * scale.float()
    if pertoken_scale is not None:
        require(pertoken_scale.shape == (len(x1),), "pertoken_scale is (M,)")
        require(pertoken_scale.dtype == torch.float32, "pertoken_scale is fp32")
        y *= pertoken_scale.unsqueeze(1)
    return y.to(output_dtype)


OPERATORS = (npu_convert_weight_to_int4pack, npu_weight_quant_batchmatmul, npu_quant_matmul)


def _not_simulated(*arguments: object) -> None:
    if any(argument is not None for argument in arguments):
        raise NotImplementedError("The stand-in for torch_npu does not simulate one of these arguments")
