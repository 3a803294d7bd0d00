"""The products of `rounded_product.c`."""

from typing import Any

import torch
from torch import Tensor

from hwqat.plugin import QuantizedActivations, QuantizedWeight
from hwqat_cpu.float_matmul import is_readable
from hwqat_cpu.library import Library, require

# With fewer rows or columns, or shorter sums, rounding the operands costs more than it saves.
LEAST_SIDE, LEAST_DEPTH = 32, 128


def int16_pays(a: Tensor, b: Tensor) -> bool:
    """Return whether `int16_matmul` takes these operands, and is faster on them than fp32."""
    if torch.compiler.is_compiling() or not (is_readable(a) and is_readable(b)):
        return False
    return min(len(a), b.shape[1]) >= LEAST_SIDE and len(b) >= LEAST_DEPTH


def int16_matmul(library: Library, a: Tensor, b: Tensor) -> Tensor:
    return _matmul(library, a, b, 16, torch.float32)


def int8_matmul(library: Library, a: Tensor, b: Tensor) -> Tensor:
    return _matmul(library, a, b, 8, a.dtype)


def rounded_gradient(library: Library, grad: Tensor, b: QuantizedWeight | QuantizedActivations) -> Tensor:
    """Return `int8_matmul` of a gradient and the values of `b`, which are expanded a run at a time."""
    (depth, width), (rows, groups) = b.codes.shape, b.scales.shape
    require(b.codes.dtype == torch.int8 and rows == depth, "int8 codes with scales for each row")
    require(groups == 1 or width % (16 * groups) == 0, "groups that 16 divides")
    left, right = _lines(grad, depth), (b.codes, None, width, 1, width, torch.int8)
    out = torch.empty(grad.shape[0], width, dtype=grad.dtype, device="cpu")
    product = *_fields(left), *right, depth, 8, None, out, out.dtype, 0, 0
    zeros = None if b.zero_points is None else b.zero_points.float()
    library.call("rounded_product_with_codes", *product, b.scales.float(), zeros, groups)
    return out


def add_products(library: Library, sums: Tensor, a: Tensor | None, b: Tensor, weights: Tensor) -> None:
    """Add the products in int8. A Gram matrix's two sides round alike, so it stays positive semi-definite."""
    left, right = (_lines(x.T, len(weights)) for x in (b if a is None else a, b))
    require((sums.shape, sums.dtype) == ((len(left), len(right)), torch.float32), "fp32 sums that fit")
    operands, factors = (*_fields(left), *_fields(right)), weights.float().sqrt()
    library.call("rounded_product", *operands, len(b), 8, factors, sums, sums.dtype, True, a is None)


class Int8Linear(torch.nn.Module):
    """A module, so that hwqat can find its buffer and move it to a file."""

    def __init__(self, library: Library, weight: Tensor) -> None:
        super().__init__()
        self._library, (self._height, self._width) = library, weight.shape
        weight, count = _lines(weight, self._width), torch.zeros((), dtype=torch.int64, device="cpu")
        left, rest = (None, None, 0, 0, 0, 0), (self._width, 8, None, count, 0, 0, 0)
        library.call("pack_right", *left, *_fields(weight), *rest)
        words = torch.empty(int(count), dtype=torch.int32, device="cpu")
        library.call("pack_right", *left, *_fields(weight, words), *rest)
        self.words = torch.nn.Buffer(words, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x, right = _lines(x, self._width), (None, self.words, self._height, 0, 0, 0)
        out = x.new_empty(len(x), self._height)
        self._library.call("rounded_product", *_fields(x), *right, self._width, 8, None, out, out.dtype, 0, 0)
        return out


def _matmul(library: Library, a: Tensor, b: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    depth, width = b.shape
    left, right = _lines(a, depth), _lines(b.T, depth)
    out = torch.empty(a.shape[0], width, dtype=dtype, device="cpu")
    library.call("rounded_product", *_fields(left), *_fields(right), depth, bits, None, out, dtype, 0, 0)
    return out


def _lines(x: Tensor, depth: int) -> Tensor:
    """Return a (lines, depth) operand as the C reads it."""
    require(x.is_cpu and x.dtype in (torch.float32, torch.bfloat16), "fp32 or bf16 on the host")
    require(x.ndim == 2 and x.shape[1] == depth and x.numel() > 0, f"some lines of {depth} terms")
    return x if 1 in x.stride() else x.contiguous()


def _fields(x: Tensor, packed: Tensor | None = None) -> tuple[Any, ...]:
    return x.data_ptr(), packed, x.shape[0], *x.stride(), x.dtype
