"""Layers that train through quantization: the forward pass rounds, and gradients pass straight through."""

from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from hwqat.quant import reference
from hwqat.quant.dense import dense, finish, rows
from hwqat.quant.kernels import LayerKernels
from hwqat.quant.reference import QuantizedWeight
from hwqat.quant.selection import is_transposed
from hwqat.quant.shadow import Shadowed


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
        ctx: Any, layer: "QatLinear", x: Tensor, weight: Tensor, scales: Any, a: Any, b: Any, scaling: float
    ) -> Tensor:
        x = layer.kernels.activations(x)
        ctx.layer, ctx.scaling = layer, scaling
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:]) else None, weight, a, b)
        rounded = layer.rounded(
            merge(weight, None if a is None else Adapter(a, b, scaling), layer.transposed)
        )
        return layer.kernels.matmul(x, rounded if layer.transposed else rounded.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b = ctx.saved_tensors
        layer, matmul = ctx.layer, ctx.layer.kernels.matmul
        _, for_x, for_weight, for_scales = ctx.needs_input_grad[:4]
        adapter = None if a is None else Adapter(a, b, ctx.scaling)
        grad_x = grad_weight = grad_scales = grad_a = grad_b = None
        if for_x or for_scales:
            rounded = layer.rounded(merge(weight, adapter, layer.transposed))
            grad_x = matmul(grad, rounded.T if layer.transposed else rounded) if for_x else None
        if for_weight:
            grad_weight = matmul(x.T, grad) if layer.transposed else matmul(grad.T, x)
        if for_scales:  # a weight is its code times its scale
            sums = rounded.mul_(grad_weight).view(*layer.scales.shape, -1).sum(-1)
            grad_scales = sums / layer.stored_scales()
        if adapter:
            grad_a = (grad @ b.to(grad.dtype)).T @ x * ctx.scaling
            grad_b = grad.T @ (x @ a.to(grad.dtype).T) * ctx.scaling
        return None, grad_x, grad_weight, grad_scales, grad_a, grad_b, None


class QatLinear(nn.Module):
    """Stands in for a linear layer, with the same parameters under the same names.

    Without a grid, each pass takes the scales from the weight's range. With one, which calibration fills,
    codes are taken in fixed `steps` and stand for multiples of `scales`. The two start equal, and are kept
    apart so that a scale can be learnt without flipping its codes.
    """

    bias: nn.Parameter | None
    steps: nn.Parameter | None
    scales: nn.Parameter | None
    zero_points: nn.Parameter | None

    def __init__(self, layer: Any, kernels: LayerKernels) -> None:
        super().__init__()
        self.weight: nn.Parameter = layer.weight
        self.register_parameter("bias", layer.bias)
        for name in ("steps", "scales", "zero_points"):
            self.register_parameter(name, None)
        self.transposed = is_transposed(layer)
        self.kernels = kernels
        self.enabled = True
        self.positive_scales = False

    @property
    def matrix(self) -> Tensor:
        """The weight, seen as (out, in)."""
        return self.weight.T if self.transposed else self.weight

    def add_grid(self, positive_scales: bool = False) -> None:
        scheme, (height, width) = self.kernels.scheme, self.weight.shape
        ones = torch.ones(height, width // (scheme.group_size or width), device=self.weight.device)
        self.steps = nn.Parameter(ones, requires_grad=False)
        # A scale with three bits or none after the point is too coarse to learn.
        is_learnt = self.weight.requires_grad and scheme.scales in ("range", "ggml")
        self.scales = nn.Parameter(ones.clone(), requires_grad=is_learnt)
        self.zero_points = None if scheme.symmetric else nn.Parameter(ones.clone(), requires_grad=False)
        self.positive_scales = positive_scales

    @torch.no_grad()
    def set_grid(self, scales: Tensor, zero_points: Tensor | None) -> None:
        for parameter, value in (self.steps, scales), (self.scales, scales), (self.zero_points, zero_points):
            if parameter is not None and value is not None:
                parameter.copy_(value)

    def stored_scales(self) -> Tensor:
        assert self.scales is not None
        scales = self.scales.detach()
        return reference.storable_scales(
            scales.abs() if self.positive_scales else scales, self.kernels.scheme
        )

    def quantized(self, weight: Tensor) -> QuantizedWeight:
        """The codes and scales that a pass over `weight`, with any adapter merged, stands for."""
        if self.steps is None:
            return reference.quantize_weight(weight, self.kernels.scheme)
        zero_points = None if self.zero_points is None else self.zero_points.detach()
        return reference.quantize_on_grid(
            weight, self.kernels.scheme, self.steps.detach(), self.stored_scales(), zero_points
        )

    def rounded(self, weight: Tensor) -> Tensor:
        """Their product in the compute dtype, by the backend's kernels."""
        if self.steps is None:
            return self.kernels.weight(weight.contiguous())
        if self.zero_points is not None:
            return self.quantized(weight).dequantize(self.kernels.dtype)
        return self.kernels.on_grid(weight.contiguous(), self.steps.detach(), self.stored_scales())

    # A compiler may reorder the arithmetic, and would then train other codes than the saved ones.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, adapter: Adapter | None = None) -> Tensor:
        if not self.enabled:
            return dense(x, self.matrix, self.bias, self.kernels.matmul, self.kernels.dtype)
        product = _QuantizedProduct.apply(
            self, rows(x), self.weight, self.scales, *(adapter or (None, None, 0.0))
        )
        return finish(product, x, self.bias)


class QatLora(lora.Linear):  # type: ignore[misc]
    """peft's layer, computing Q(W + BA) where peft would compute Q(W) + BA."""

    def forward(self, x: Tensor) -> Any:
        if self.disable_adapters or not self.base_layer.enabled:
            return super().forward(x)
        return self.base_layer(x, Adapter.of(self))


def set_quantization(model: nn.Module, enabled: bool) -> None:
    for module in model.modules():
        if isinstance(module, QatLinear | Shadowed):
            module.enabled = enabled
