"""Layers that train through quantization: the forward pass rounds, and gradients pass straight through."""

from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from hwqat.grids import reference
from hwqat.grids.reference import QuantizedActivations, QuantizedWeight
from hwqat.kernels.layer_kernels import LayerKernels
from hwqat.layers.code_cache import KeepsCodes, shared_codes
from hwqat.layers.dense import dense, finish, rows
from hwqat.layers.qat_weights import Shadowed
from hwqat.models.structure import is_transposed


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
    """Q(x) @ Q(W + BA).T. Each side is its codes, or a float tensor that is rounded already."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: "QatLinear",
        inputs: Any,
        x: Tensor,
        weight: Tensor,
        scales: Any,
        a: Any,
        b: Any,
        scaling: float,
    ) -> Tensor:
        ctx.layer, ctx.scaling = layer, scaling
        parts = [inputs] if isinstance(inputs, Tensor) else vars(inputs).values()
        ctx.save_for_backward(weight, a, b, *(parts if any(ctx.needs_input_grad[3:]) else ()))
        adapter, kernels = None if a is None else Adapter(a, b, scaling), layer.kernels
        coded = layer.coded(weight, adapter, again=any(ctx.needs_input_grad))
        if kernels.codes and kernels.codes.product and not isinstance(coded, Tensor):
            return kernels.codes.product(inputs, coded)
        rounded = layer.floats(coded)
        return kernels.matmul(layer.floats(inputs), rounded if layer.transposed else rounded.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, a, b, *parts = ctx.saved_tensors
        layer, grad = ctx.layer, grad.contiguous()
        for_x, for_weight, for_scales = ctx.needs_input_grad[2:5]
        adapter = None if a is None else Adapter(a, b, ctx.scaling)
        inputs = QuantizedActivations(*parts) if len(parts) > 1 else next(iter(parts), None)
        grad_x = grad_weight = grad_scales = grad_a = grad_b = None
        if for_x or for_scales:
            coded = layer.coded(weight, adapter, again=False)
            grad_x = _input_gradient(layer, grad, coded) if for_x else None
        if for_weight:
            grad_weight = _weight_gradient(layer, grad, inputs)
            grad_scales = _scale_gradient(layer, grad_weight, coded) if for_scales else None
        if adapter:
            x = layer.floats(inputs)
            grad_a = (grad @ b.to(grad.dtype)).T @ x * ctx.scaling
            grad_b = grad.T @ (x @ a.to(grad.dtype).T) * ctx.scaling
        return None, None, grad_x, grad_weight, grad_scales, grad_a, grad_b, None


def _input_gradient(layer: "QatLinear", grad: Tensor, weight: Any) -> Tensor:
    codes = layer.kernels.codes
    if codes and codes.input_gradient and not layer.transposed:
        return codes.input_gradient(grad, weight)
    rounded = layer.floats(weight)
    return layer.kernels.matmul(grad, rounded.T if layer.transposed else rounded)


def _weight_gradient(layer: "QatLinear", grad: Tensor, inputs: Any) -> Tensor:
    codes, matmul = layer.kernels.codes, layer.kernels.matmul
    if codes and codes.weight_gradient and not isinstance(inputs, Tensor):
        return codes.weight_gradient(grad, inputs)
    x = layer.floats(inputs)
    return matmul(x.T, grad) if layer.transposed else matmul(grad.T, x)


def _scale_gradient(layer: "QatLinear", grad_weight: Tensor, weight: Any) -> Tensor:
    if layer.kernels.codes:
        return layer.kernels.codes.scale_gradient(grad_weight.contiguous(), weight)
    scales = layer.stored_scales()
    sums: Tensor = weight.mul_(grad_weight).view(*scales.shape, -1).sum(-1)
    return sums / scales


class QatLinear(KeepsCodes):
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

    def coded(self, weight: Tensor, adapter: Adapter | None, again: bool) -> QuantizedWeight | Tensor:
        """Q(W + BA), as codes if the kernels work from those. `again`: the backward pass will ask too."""
        codes, kept, key = self.kernels.codes, self.kept, (self, adapter is not None)
        found = kept.codes.pop(key, None) if kept else None
        if found is None:
            merged = merge(weight, adapter, self.transposed).contiguous()
            if codes is None:
                return self.rounded(merged)
            if self.steps is None:
                found = codes.weight(merged)
            elif self.zero_points is None:
                found = codes.on_grid(merged, self.steps.detach(), self.stored_scales())
            else:
                found = self.quantized(merged)
        if kept and (again or not kept.last_pass):
            kept.codes[key] = found
        return found

    def floats(self, operand: QuantizedWeight | QuantizedActivations | Tensor) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        assert self.kernels.codes is not None
        return self.kernels.codes.dequantize(operand)

    # A compiler may reorder the arithmetic, and would then train other codes than the saved ones.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, adapter: Adapter | None = None) -> Tensor:
        if not (self.enabled and x.numel()):  # an expert may get no token
            return dense(x, self.matrix, self.bias, self.kernels.matmul, self.kernels.dtype)
        flat, codes, kind = rows(x), self.kernels.codes, self.kernels.scheme.activations
        plain = flat.detach()
        inputs = (
            shared_codes(x, kind, lambda: codes.activations(plain))
            if codes and kind
            else self.kernels.activations(plain)
        )
        product = _QuantizedProduct.apply(
            self, inputs, flat, self.weight, self.scales, *(adapter or (None, None, 0.0))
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
