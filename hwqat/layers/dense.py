"""Float linear layers on the backend's fastest matmul."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hwqat.backend.hook_results import Matmul


class _Product(torch.autograd.Function):
    """Casts the weight in each pass. Autocast would keep every cast, and so a whole model on each rank."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, matmul: Matmul) -> Tensor:
        ctx.matmul = matmul
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return matmul(x, weight.to(x.dtype).T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = ctx.matmul(grad, weight.to(grad.dtype)) if ctx.needs_input_grad[0] else None
        return grad_x, None if x is None else ctx.matmul(grad.T, x), None


def dense(x: Tensor, weight: Tensor, bias: Tensor | None, matmul: Matmul, dtype: torch.dtype) -> Tensor:
    """Compute `F.linear` in `dtype`, for x of (..., in) and a weight of (out, in)."""
    if matmul is torch.mm and weight.dtype == dtype:
        return nn.functional.linear(x, weight, bias)
    return finish(_Product.apply(rows(x).to(dtype), weight, matmul), x, bias)


def rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def finish(product: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """Give a (tokens, out) product the leading dimensions of x, and add the bias."""
    product = product.view(*x.shape[:-1], product.shape[-1])
    return product if bias is None else product + bias.to(product.dtype)


class FastLinear(nn.Linear):
    """Stands in for a plain linear layer, with the same parameters."""

    def __init__(self, layer: nn.Linear, matmul: Matmul, dtype: torch.dtype) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self.matmul, self.compute_dtype = matmul, dtype

    def forward(self, input: Tensor) -> Tensor:
        return dense(input, self.weight, self.bias, self.matmul, self.compute_dtype)


class FastConv1D(Conv1D):  # type: ignore[misc]
    """The same for GPT-2's layers, whose weight is (in, out)."""

    matmul: Matmul
    compute_dtype: torch.dtype

    def forward(self, x: Tensor) -> Tensor:
        return dense(x, self.weight.T, self.bias, self.matmul, self.compute_dtype)
