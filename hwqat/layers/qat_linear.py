"""Linear layers that train through quantization: they round, and gradients pass straight through."""

from dataclasses import replace
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from hwqat.distributed.dtensors import keep_rows
from hwqat.grids.tensors import QuantizedWeight, QuantParams
from hwqat.kernels.layer_kernels import LayerKernels, Operand
from hwqat.layers.code_cache import KeepsCodes, encoded_input
from hwqat.layers.dense import dense, finish, rows
from hwqat.layers.lora import Adapter, merge
from hwqat.layers.qat_weights import WeightRounding


class _QuantizedProduct(torch.autograd.Function):
    """Q(x) @ Q(W + BA).T. `inputs` is Q(x); x and the scales are only here to receive their gradients."""

    @staticmethod
    def forward(
        ctx: Any, layer: "QatLinear", inputs: Operand, x: Tensor, weight: Tensor, *rest: Any
    ) -> Tensor:
        scales, a, b, scaling = rest
        ctx.given = layer, layer.kernels, type(inputs), scaling
        kept = inputs.parts().values() if any(ctx.needs_input_grad[3:]) else ()
        ctx.save_for_backward(weight, a, b, *kept)
        adapter = None if a is None else Adapter(a, b, scaling)
        encoded = layer.encoded(weight, adapter, layer.kernels, any(ctx.needs_input_grad), scales)
        return layer.kernels.product(inputs, encoded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, a, b, *parts), (layer, kernels, kind, scaling) = ctx.saved_tensors, ctx.given
        for_x, for_weight, for_scales, for_a, for_b = ctx.needs_input_grad[2:7]
        grad, inputs = grad.contiguous(), kind(*parts) if parts else None
        grad_x = grad_weight = grad_scales = grad_a = grad_b = None
        if for_x or for_scales:
            adapter = None if a is None else Adapter(a, b, scaling)
            encoded = layer.encoded(weight, adapter, kernels, again=False)
            grad_x = kernels.input_gradient(grad, encoded) if for_x else None
        if for_weight or for_scales:
            grad_weight = kernels.weight_gradient(grad, inputs)
            grad_scales = kernels.scale_gradient(grad_weight, encoded) if for_scales else None
            grad_weight = layer.turn(grad_weight)
        if for_a or for_b:
            x = kernels.decode(inputs)
            grad_a = (grad @ b.to(grad.dtype)).T @ x * scaling
            grad_b = grad.T @ (x @ a.to(grad.dtype).T) * scaling
        return None, None, grad_x, grad_weight, grad_scales, grad_a, grad_b, None


class QatLinear(KeepsCodes):
    """Stands in for a linear layer, with the same parameters under the same names.

    After `add_fit` it also has the parts of a `QuantParams` as parameters, for calibration to fill. Without them,
    each pass takes the scales from the weight's range.
    """

    bias: nn.Parameter | None
    spacing: nn.Parameter | None
    scales: nn.Parameter
    zero_points: nn.Parameter | None

    def __init__(self, layer: Any, kernels: LayerKernels, turned: bool = False) -> None:
        """`turned`: the weight is (in, out), and is quantized as (out, in)."""
        super().__init__()
        self.turned = turned
        self.weight: nn.Parameter = layer.weight
        self.register_parameter("bias", layer.bias)
        for name in ("spacing", "scales", "zero_points"):
            self.register_parameter(name, None)
        self.kernels = kernels
        self.out_features, self.in_features = self.matrix.shape
        self.enabled = True
        self.positive_scales = False

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.kernels.grid.scheme}"

    @property
    def matrix(self) -> Tensor:
        """The weight, seen as (out, in)."""
        return self.weight.T if self.kernels.transposed or self.turned else self.weight

    def turn(self, weight: Tensor) -> Tensor:
        """From how the weight lies to how it is quantized, or back."""
        return weight.T if self.turned else weight

    @property
    def stored(self) -> Tensor:
        """What `encoded` is given."""
        return self.weight

    def add_fit(self, positive_scales: bool = False, device: str | None = None) -> None:
        grid, (height, width) = self.kernels.grid, self.turn(self.weight).shape
        for name, part in grid.params_by_range(torch.zeros(1, width, device="cpu")).parts().items():
            ones = torch.ones(height, part.shape[1], device=device or self.weight.device)
            is_learnt = name == "scales" and grid.learns_scales and self.weight.requires_grad
            setattr(self, name, nn.Parameter(ones, is_learnt))
        self.positive_scales = positive_scales

    def set_fit(self, fit: QuantParams) -> None:
        for name, part in fit.parts().items():
            keep_rows(getattr(self, name), part)

    def learnt_scales(self) -> Tensor:
        """As the optimizer left them, before they are rounded to what can be stored."""
        return self.scales

    @torch.no_grad()
    def fit(self, learnt: Tensor | None = None) -> QuantParams | None:
        """`learnt` are the `learnt_scales`, if they are at hand."""
        if self.spacing is None:
            return None
        learnt = self.learnt_scales() if learnt is None else learnt
        fit = QuantParams(self.spacing, learnt, self.zero_points).map(lambda x: x.detach().float())
        scales = fit.scales.abs() if self.positive_scales else fit.scales
        return replace(fit, scales=self.kernels.grid.storable(scales))

    def quantized(self, weight: Tensor) -> QuantizedWeight:
        """The codes and scales that a pass over `weight`, with any adapter merged, stands for."""
        return self.kernels.grid.encode_by_rows(self.turn(weight), self.fit())

    def encoded(
        self,
        weight: Tensor,
        adapter: Adapter | None,
        kernels: LayerKernels,
        again: bool,
        learnt: Tensor | None = None,
    ) -> Operand:
        """Q(W + BA), by the kernels. `again`: the backward pass will ask too."""
        kept, key = self.kept if kernels.from_codes else None, (self, adapter is not None)
        found = kept.codes.pop(key, None) if kept else None
        if found is None:
            merged = merge(weight, adapter, kernels.transposed or self.turned)
            found = kernels.encode(self.turn(merged), self.fit(learnt))
        if kept and (again or not kept.last_pass):
            kept.codes[key] = found
        return found

    # A compiler may reorder the arithmetic, and would then train other codes than the saved ones.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, adapter: Adapter | None = None) -> Tensor:
        if not (self.enabled and x.numel()):  # an expert may get no token
            return dense(x, self.matrix, self.bias, self.kernels.matmul, self.kernels.dtype)
        scales = None if self.spacing is None else self.learnt_scales()
        given = encoded_input(x, self.kernels), rows(x), self.stored, scales, *(adapter or (None, None, 0.0))
        return finish(_QuantizedProduct.apply(self, *given), x, self.bias)


class QatLora(lora.Linear):  # type: ignore[misc]
    """peft's layer, computing Q(W + BA) where peft would compute Q(W) + BA."""

    def forward(self, x: Tensor) -> Any:
        adapter = Adapter.of(self) if self.base_layer.enabled else None
        return self.base_layer(x, adapter) if adapter else super().forward(x)


def set_quantization(model: nn.Module, enabled: bool) -> None:
    for module in model.modules():
        if isinstance(module, QatLinear | WeightRounding):
            module.enabled = enabled
