"""The kernels of `layers.c` and `loss.c`."""

from typing import Any

import torch
from torch import Tensor

from hwqat_cpu.library import Library, floating, require

ROWS_A_PART = 64  # of a norm's backward pass


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        require(weight.shape == x.shape[-1:], "a weight for each of a row's values")
        ctx.library, ctx.eps = library, float(eps)
        x = floating(x)
        ctx.save_for_backward(x, weight)
        out = torch.empty_like(x)
        library.call("rms_norm", x, weight.float(), out, x.shape[:-1].numel(), len(weight), x.dtype, ctx.eps)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, grad_x = x.shape[:-1].numel(), torch.empty_like(x)
        parts = torch.zeros(-(-rows // ROWS_A_PART), len(weight), dtype=torch.float32)
        tensors = grad.contiguous(), x, weight.float(), grad_x, parts
        ctx.library.call("rms_norm_backward", *tensors, len(parts), rows, len(weight), x.dtype, ctx.eps)
        return None, grad_x, parts.sum(0), None


class Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, gate: Tensor, up: Tensor) -> Tensor:
        require((gate.shape, gate.dtype) == (up.shape, up.dtype), "two tensors of one shape and dtype")
        ctx.library, gate, up = library, floating(gate), floating(up)
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(gate)
        library.call("swiglu", gate, up, out, gate.numel(), gate.dtype)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        ctx.library.call("swiglu_backward", grad.contiguous(), gate, up, *grads, gate.numel(), gate.dtype)
        return None, *grads


def token_losses(
    library: Library, logits: Tensor, targets: Tensor, teacher: Tensor | None, kl_share: float
) -> tuple[Tensor, Tensor]:
    logits, (tokens, count) = floating(logits), logits.shape
    require(teacher is None or (teacher.shape, teacher.dtype) == (logits.shape, logits.dtype), "like logits")
    require(len(targets) == tokens and bool(((targets >= 0) & (targets < count)).all()), "a target a token")
    losses = torch.empty(tokens, 2, dtype=torch.float32)
    tensors = logits, teacher, targets.long().contiguous(), losses
    library.call("token_losses", *tensors, tokens, count, logits.dtype, float(kl_share))
    return losses.sum(0), logits
