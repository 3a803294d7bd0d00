"""The products of `int16_product.c`."""

import torch
from torch import Tensor

from hwqat_cpu.library import Library, require

PLAIN = Tensor, torch.nn.Parameter
# With fewer rows or columns, or shorter sums, rounding the operands costs more than it saves.
LEAST_SIDE, LEAST_DEPTH = 16, 128


def pays(a: Tensor, b: Tensor) -> bool:
    """Return whether `matmul` takes these operands, and is faster on them than fp32."""
    is_plain = not torch.compiler.is_compiling() and type(a) in PLAIN and type(b) in PLAIN
    is_readable = is_plain and a.is_cpu and b.is_cpu and a.dtype == b.dtype == torch.float32
    return is_readable and min(len(a), b.shape[1]) >= LEAST_SIDE and len(b) >= LEAST_DEPTH


def matmul(library: Library, a: Tensor, b: Tensor) -> Tensor:
    out = torch.empty(len(a), b.shape[1], dtype=torch.float32, device="cpu")
    _multiply(library, a, b.T, None, out, add=False)
    return out


def add_products(library: Library, sums: Tensor, a: Tensor | None, b: Tensor, weights: Tensor) -> None:
    require(weights.shape == b.shape[:1], "a weight for each token")
    _multiply(library, None if a is None else a.T, b.T, weights.float().sqrt(), sums, add=True)


def _multiply(
    library: Library, a: Tensor | None, b: Tensor, factors: Tensor | None, out: Tensor, add: bool
) -> None:
    """Multiply (rows, depth) `a` by the transpose of (columns, depth) `b`."""
    left, right = (x if 1 in x.stride() else x.contiguous() for x in (b if a is None else a, b))
    require(left.is_cpu and right.is_cpu and left.shape[1] == right.shape[1], "host matrices of one depth")
    require({left.dtype, right.dtype} <= {torch.float32, torch.bfloat16}, "fp32 or bf16")
    require((out.shape, out.dtype) == ((len(left), len(right)), torch.float32), "fp32 sums that fit")
    first = None if a is None else left.data_ptr(), len(left), *left.stride(), left.dtype
    second = right.data_ptr(), len(right), *right.stride(), right.dtype
    library.call("int16_product", *first, *second, factors, out, right.shape[1], add)
