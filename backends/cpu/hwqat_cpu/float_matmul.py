"""Float matmuls for AMD's CPUs, on which MKL, torch's choice for fp32, takes a slower path."""

import torch
from torch import Tensor

from hwqat_cpu.library import Library, require

PLAIN = Tensor, torch.nn.Parameter
FEW_ROWS = 64  # with more, copying a transposed weight into panels pays


def native_matmul(library: Library, a: Tensor, b: Tensor) -> Tensor:
    """Multiply by `float_product.c`, but for a single row, which would leave its tiles nearly empty."""
    if torch.compiler.is_compiling() or not (is_readable(a) and is_readable(b)) or len(a) == 1:
        return a @ b
    require(a.shape[1] == len(b), "as many columns on the left as rows on the right")
    if len(a) <= FEW_ROWS < b.shape[1] and b.stride(0) == 1:
        return _product(library, b.T, a.T).T.contiguous()
    return _product(library, a, b)


def onednn_matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.numel() == 0:
        return a @ b
    if not b.T.is_contiguous():  # with gaps between its rows, oneDNN would take a loop that is far slower
        b = b.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return product


def is_readable(x: Tensor) -> bool:
    return type(x) in PLAIN and x.is_cpu and x.dtype == torch.float32 and x.ndim == 2 and x.numel() > 0


def _product(library: Library, a: Tensor, b: Tensor) -> Tensor:
    (rows, depth), width = a.shape, b.shape[1]
    b = b if 1 in b.stride() else b.contiguous()
    out = torch.empty(rows, width, dtype=torch.float32, device="cpu")
    library.call("matmul", a.data_ptr(), rows, *a.stride(), out, depth, width, b.data_ptr(), *b.stride())
    return out
