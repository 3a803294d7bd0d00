"""The kernels of `attention.c`."""

from ctypes import c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from hwqat_cpu.library import TYPES, Library, require, structure

Heads = structure(data=c_void_p, batch_stride=c_int64, head_stride=c_int64, stride=c_int64)
Shape = structure(
    **dict.fromkeys(("batch", "heads", "kv_heads", "length", "size", "type"), c_int64), scale=c_double
)


def attention(library: Library, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    (batch, heads, queries, size), (kv_heads, length) = query.shape, key.shape[1:3]
    require(key.shape == value.shape == (batch, kv_heads, length, size), "keys and values like the queries")
    require(heads % kv_heads == 0 and queries in (1, length), "one query, or one for each key")
    require(query.dtype == key.dtype == value.dtype, "one dtype")
    shape = Shape(batch, heads, kv_heads, length, size, TYPES[query.dtype], scale)
    query, key, value = map(_with_whole_rows, (query, key, value))
    if queries == length:
        out: Tensor = _Attention.apply(library, shape, query, key, value)
        return out
    if key.stride(2) != value.stride(2):
        key, value = key.contiguous(), value.contiguous()
    out = _by_token(query)
    library.call("attention_step", _heads(query, key, value, out), None, shape)
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, shape: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        out, log_sums = _by_token(query), torch.empty(query.shape[:3], dtype=torch.float32)
        library.call("attention", _heads(query, key, value, out), log_sums, shape)
        ctx.given = library, shape
        ctx.save_for_backward(query, key, value, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (library, shape), (query, key, value, log_sums) = ctx.given, ctx.saved_tensors
        grad, grads = _with_whole_rows(grad), [_by_token(query) for _ in range(3)]
        library.call("attention_backward", _heads(query, key, value, grad, *grads), log_sums, shape)
        by_kv_head = (x.transpose(1, 2).unflatten(2, (shape.kv_heads, -1)) for x in grads[1:])
        return None, None, grads[0], *(x.sum(3).transpose(1, 2) for x in by_kv_head)


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, _, length, size = x.shape
        shapes = (1, length, size), (batch, length, size)
        require(cos.shape == sin.shape and cos.shape in shapes, "an angle a value")
        require(size % 2 == 0, "heads of an even size")
        ctx.library, angles = library, [part.float().contiguous() for part in (cos, sin)]
        ctx.save_for_backward(*angles)
        return _rotated(library, x, *angles, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, _rotated(ctx.library, grad, *ctx.saved_tensors, backward=True), None, None


def _rotated(library: Library, x: Tensor, *angles: Tensor, backward: bool) -> Tensor:
    x, out, (batch, heads, length, size) = _with_whole_rows(x), _by_token(x), x.shape
    shape = Shape(batch, heads, heads, length, size, TYPES[x.dtype], 1)
    stride = length * size if len(angles[0]) > 1 else 0
    library.call("rotate", _heads(x, out), *angles, stride, shape, backward)
    return out


def _with_whole_rows(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _by_token(query: Tensor) -> Tensor:
    """Return an empty tensor of the same shape, with a token's heads side by side, as projections have."""
    batch, heads, length, size = query.shape
    strides = length * heads * size, size, heads * size, 1
    return torch.empty_strided((batch, heads, length, size), strides, dtype=query.dtype)


def _heads(*tensors: Tensor) -> Any:
    is_readable = all(x.is_cpu and x.dtype in (torch.float32, torch.bfloat16) for x in tensors)
    require(is_readable, "fp32 or bf16 on the host")
    return (Heads * len(tensors))(*(Heads(x.data_ptr(), *x.stride()[:3]) for x in tensors))
