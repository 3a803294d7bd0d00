"""Triton kernels for llama.cpp's blocks."""

# Triton reads a kernel's annotations as its own types, and its decorator has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import torch
import triton
import triton.language as tl
from torch import Tensor

from hwqat_gpu.triton_kernel import group_tile, nearest, options, store


@triton.jit
def round_blocks(source, target, blocks, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Round ROWS of the `blocks` runs of SIZE elements, each to 255 evenly spaced values."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets, inside = rows * SIZE + columns, (rows < blocks) & (columns < SIZE)
    x = tl.load(source + offsets, mask=inside, other=0.0).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 2.0**-100), 127.0)
    store(target + offsets, nearest(x * tl.div_rn(1.0, scale)) * scale, inside)


def fake_quantize(x: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    out, blocks = torch.empty_like(x, dtype=dtype), x.numel() // size
    fixed = group_tile(size, blocks)
    round_blocks[(triton.cdiv(blocks, fixed["ROWS"]),)](x, out, blocks, **fixed, **options(size))
    return out
