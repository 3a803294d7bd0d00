"""Layers that train through quantization: the forward pass rounds, and gradients pass straight through."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from hwqat.quant.dense import dense, finish, rows
from hwqat.quant.kernels import KernelChooser, LayerKernels
from hwqat.quant.selection import is_transposed, layers_to_quantize


class Adapter(NamedTuple):
    """The update `scaling * b @ a`, for a of (rank, in) and b of (out, rank)."""

    a: Tensor
    b: Tensor
    scaling: float

    @classmethod
    def of(cls, layer: Any) -> "Adapter":
        return cls(layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"])


def merge(weight: Tensor, adapter: Adapter | None, transposed: bool) -> Tensor:
    """W + BA in fp32. Training and saving both come here, and so see the same bits."""
    if adapter is None:
        return weight
    left, right = (adapter.a.T, adapter.b.T) if transposed else (adapter.b, adapter.a)
    with torch.autocast(weight.device.type, enabled=False):
        return torch.addmm(weight.float(), left.float(), right.float(), alpha=adapter.scaling)


class _QuantizedProduct(torch.autograd.Function):
    """Q(x) @ Q(W + BA).T. The backward pass rounds the weight again, so that no copy of it is kept."""

    @staticmethod
    def forward(
        ctx: Any, layer: "QatLinear", x: Tensor, weight: Tensor, a: Tensor | None, b: Any, scaling: float
    ) -> Tensor:
        x = layer.kernels.activations(x)
        ctx.layer, ctx.scaling = layer, scaling
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:]) else None, weight, a, b)
        return layer.kernels.matmul(x, layer.rounded(weight, None if a is None else Adapter(a, b, scaling)).T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b = ctx.saved_tensors
        layer, matmul = ctx.layer, ctx.layer.kernels.matmul
        adapter = None if a is None else Adapter(a, b, ctx.scaling)
        grad_x = grad_weight = grad_a = grad_b = None
        if ctx.needs_input_grad[1]:
            grad_x = matmul(grad, layer.rounded(weight, adapter))
        if ctx.needs_input_grad[2]:
            grad_weight = matmul(x.T, grad) if layer.transposed else matmul(grad.T, x)
        if adapter:
            grad_a = (grad @ b.to(grad.dtype)).T @ x * ctx.scaling
            grad_b = grad.T @ (x @ a.to(grad.dtype).T) * ctx.scaling
        return None, grad_x, grad_weight, grad_a, grad_b, None


class QatLinear(nn.Module):
    """Stands in for a linear layer, with the same parameters under the same names."""

    def __init__(self, layer: Any, kernels: LayerKernels) -> None:
        super().__init__()
        self.weight: nn.Parameter = layer.weight
        self.register_parameter("bias", layer.bias)
        self.transposed = is_transposed(layer)
        self.kernels = kernels
        self.enabled = True

    def rounded(self, weight: Tensor, adapter: Adapter | None) -> Tensor:
        """The (out, in) weight that the forward pass multiplies by."""
        rounded = self.kernels.weight(merge(weight, adapter, self.transposed).contiguous())
        return rounded.T if self.transposed else rounded

    # A compiler may reorder the arithmetic, and would then train other codes than the saved ones.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, adapter: Adapter | None = None) -> Tensor:
        bias: Any = self.bias
        if not self.enabled:
            weight = self.weight.T if self.transposed else self.weight
            return dense(x, weight, bias, self.kernels.matmul, self.kernels.dtype)
        return finish(
            _QuantizedProduct.apply(self, rows(x), self.weight, *(adapter or (None, None, 0.0))), x, bias
        )


class QatLora(lora.Linear):  # type: ignore[misc]
    """peft's layer, computing Q(W + BA) where peft would compute Q(W) + BA."""

    def forward(self, x: Tensor) -> Any:
        if self.disable_adapters or not self.base_layer.enabled:
            return super().forward(x)
        return self.base_layer(x, Adapter.of(self))


def prepare_qat(model: nn.Module, chooser: KernelChooser, skip: Sequence[str]) -> None:
    for name, layer in layers_to_quantize(model, chooser.scheme, skip).items():
        model.set_submodule(name, QatLinear(layer, chooser.choose(*layer.get_parameter("weight").shape)))
        parent = model.get_submodule(name.rpartition(".")[0])
        if isinstance(parent, lora.Linear):
            parent.__class__ = QatLora


def set_quantization(model: nn.Module, enabled: bool) -> None:
    for module in model.modules():
        if isinstance(module, QatLinear):
            module.enabled = enabled
