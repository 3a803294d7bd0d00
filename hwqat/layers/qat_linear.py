"""Linear layers that train through quantization: they round, and gradients pass straight through."""

from dataclasses import replace
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from hwqat.backend.hook_results import TensorFunction
from hwqat.grids.tensors import QuantizedActivations, QuantizedWeight, QuantParams
from hwqat.kernels.layer_kernels import Input, LayerKernels
from hwqat.layers.code_cache import KeepsCodes, encoded_input
from hwqat.layers.dense import dense, finish, rows
from hwqat.layers.lora import Adapter, merge
from hwqat.layers.weight_quantizer import WeightQuantizer


class _QuantizedProduct(torch.autograd.Function):
    """Q(x) @ Q(W + BA).T. `inputs` is Q(x); x and the scales are only here to receive their gradients."""

    @staticmethod
    def forward(ctx: Any, layer: "QatLinear", inputs: Input, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        scales, a, b, scaling = rest
        ctx.given = layer, layer.kernels, scaling
        parts = [inputs] if isinstance(inputs, Tensor) else inputs.parts().values()
        ctx.save_for_backward(weight, a, b, *(parts if any(ctx.needs_input_grad[3:]) else ()))
        adapter = None if a is None else Adapter(a, b, scaling)
        encoded = layer.encoded(weight, adapter, layer.kernels, any(ctx.needs_input_grad), scales)
        return layer.kernels.product(inputs, encoded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, a, b, *parts), (layer, kernels, scaling) = ctx.saved_tensors, ctx.given
        for_x, for_weight, for_scales, for_a, for_b = ctx.needs_input_grad[2:7]
        grad = grad.contiguous()
        inputs = QuantizedActivations(*parts) if parts[1:] else next(iter(parts), None)
        grad_x = grad_weight = grad_scales = grad_a = grad_b = None
        if for_x or for_scales:
            adapter = None if a is None else Adapter(a, b, scaling)
            encoded = layer.encoded(weight, adapter, kernels, again=False)
            grad_x = kernels.input_gradient(grad, encoded) if for_x else None
        if for_weight or for_scales:
            grad_rows = kernels.weight_gradient(grad, inputs)
            grad_scales = kernels.scale_gradient(grad_rows, encoded) if for_scales else None
            grad_weight = kernels.layout.from_rows(grad_rows) if for_weight else None
        if for_a or for_b:
            x = kernels.decode(inputs)
            grad_a = (grad @ b.to(grad.dtype)).T @ x * scaling
            grad_b = grad.T @ (x @ a.to(grad.dtype).T) * scaling
        return None, None, grad_x, grad_weight, grad_scales, grad_a, grad_b, None


class QatLinear(WeightQuantizer, KeepsCodes):
    """Stands in for a linear layer, with the same parameters under the same names."""

    bias: nn.Parameter | None
    steps: nn.Parameter
    scales: nn.Parameter | None
    """If the scales are learnt, how far each has moved from its step. See `scale_unit`."""

    def __init__(self, layer: Any, kernels: LayerKernels, positive_scales: bool = False) -> None:
        super().__init__({"weight": kernels}, positive_scales)
        self.weight: nn.Parameter = layer.weight
        self.register_parameter("bias", layer.bias)
        self.register_parameter("scales", None)
        self.out_features, self.in_features = kernels.layout.features

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.kernels.grid.scheme}"

    @property
    def kernels(self) -> LayerKernels:
        return self.by_weight["weight"]

    @property
    def matrix(self) -> Tensor:
        """The weight, seen as (out, in)."""
        return self.kernels.layout.matrix(self.weight)

    @property
    def stored(self) -> Tensor:
        """The parameter that holds the weight."""
        return self.weight

    @property
    def has_params(self) -> bool:
        """Whether it has steps for calibration to fill. Unlike `params`, this computes nothing."""
        return hasattr(self, "steps")

    def round_input(self, x: Tensor) -> Tensor:
        return self.kernels.round_input(x, self.stored_input_scale())

    def learn_scales(self, learn: str = "weights") -> None:
        """Make the scales trainable, unless the grid's are too coarse. `learn` is `quant.learn`."""
        (height, groups), grid = self.steps.shape, self.kernels.grid
        self._learns_factors = learn in ("gains", "units")
        # A codebook's odd multiples lie too far apart to be trained one by one.
        by_block = learn == "units" or grid.has_vectors
        together = grid.block_size // grid.scheme.group_size if by_block and grid.scheme.group_size else 1
        if grid.learns_scales:
            self.scales = nn.Parameter(
                self.steps.new_zeros(height, 1 if learn == "gains" else groups // together)
            )

    def learnt_scales(self) -> Tensor | None:
        """Return the scales as the optimizer left them, before they are rounded to what can be stored."""
        if self.scales is None:
            return None
        steps = self.steps.float()
        unit = 1 / self.kernels.grid.gain_unit if self._learns_factors else scale_unit(steps, self.kernels)
        alike = torch.unflatten(steps, 1, (self.scales.shape[1], -1))
        return (alike + alike * (self.scales / unit).unsqueeze(2)).flatten(1)

    @torch.no_grad()
    def params(
        self, name: str = "weight", learnt: Tensor | None = None, storable: TensorFunction | None = None
    ) -> QuantParams | None:
        """Return the parameters with storable scales. `learnt` are the `learnt_scales`, if at hand.

        A pass gives its kernel as `storable`. Outside one, the scales may be on the host.
        """
        if (params := super().params()) is None:
            return None
        learnt = self.learnt_scales() if learnt is None else learnt
        scales = params.scales if learnt is None else learnt.detach().float()
        scales = scales.abs() if self.positive_scales else scales
        return replace(params, scales=(storable or self.kernels.grid.storable)(scales))

    def encoded(
        self,
        weight: Tensor,
        adapter: Adapter | None,
        kernels: LayerKernels,
        again: bool,
        learnt: Tensor | None = None,
    ) -> QuantizedWeight:
        """Return Q(W + BA), by the kernels. `again` says that the backward pass will ask too."""
        kept, key = self.kept, (self, adapter is not None)
        found = kept.codes.pop(key, None) if kept else None
        if found is None:
            merged = merge(weight, adapter, kernels.layout.inputs_first)
            found = kernels.encode(
                merged, self.params(learnt=learnt, storable=kernels.native.storable_scales)
            )
        if kept and (again or not kept.last_pass):
            kept.codes[key] = found
        return found

    # A compiler may reorder the arithmetic, and would then train other codes than the saved ones.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, adapter: Adapter | None = None) -> Tensor:
        if not (self.enabled and x.numel()):  # an expert may get no token
            return dense(x, self.matrix, self.bias, self.kernels.matmul, self.kernels.dtype)
        inputs = encoded_input(x, self.kernels, self.stored_input_scale())
        given = inputs, rows(x), self.stored, self.learnt_scales()
        return finish(_QuantizedProduct.apply(self, *given, *(adapter or (None, None, 0.0))), x, self.bias)


def scale_unit(steps: Tensor, kernels: LayerKernels) -> Tensor:
    """Return the size of a typical weight, which is the unit of a learnt scale's relative change.

    Adam moves every parameter about as far in a step. An 8-bit scale is a hundredth of a weight, so the
    scale itself would be thrown about. In this unit, a step changes a scale by about the share by which it
    changes a typical weight, at any bit width. Weight decay pulls a scale back to its start, not to zero.
    """
    return steps.abs().mean() * kernels.grid.reach / 2


class QatLora(lora.Linear):  # type: ignore[misc]
    """peft's layer, computing Q(W + BA) where peft would compute Q(W) + BA."""

    def forward(self, x: Tensor) -> Any:
        adapter = Adapter.of(self) if self.base_layer.enabled else None
        return self.base_layer(x, adapter) if adapter else super().forward(x)
