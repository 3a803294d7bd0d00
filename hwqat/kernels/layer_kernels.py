"""The one interface through which a quantized layer computes, whichever kernels its backend has."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hwqat.backend.hook_results import Matmul, QuantKernels
from hwqat.grids.grid import Grid
from hwqat.grids.layout import WeightLayout
from hwqat.grids.tensors import QuantizedActivations, QuantizedWeight, QuantParams
from hwqat.kernels.activation_quantizers import ActivationQuantizer
from hwqat.kernels.int8_matmul import int8_pays

Input = QuantizedActivations | Tensor
REFERENCE = QuantKernels(name="reference")


@dataclass(frozen=True)
class LayerKernels:
    """A backend's checked kernels for one weight, with the reference in every gap."""

    grid: Grid
    layout: WeightLayout
    dtype: torch.dtype
    matmul: Matmul
    native: QuantKernels
    activations: ActivationQuantizer | None = None
    gradient_matmul: Matmul | None = None
    """If this is None, gradients are by `matmul` too."""

    def __deepcopy__(self, _: object) -> "LayerKernels":
        return self

    def encode(self, weight: Tensor, params: QuantParams | None = None) -> QuantizedWeight:
        """Quantize a weight that lies as in its model. Without `params`, each group's range sets them."""
        native, rows = self.native, self.layout.to_rows(weight).contiguous()
        if params is None:
            return (native.quantize_weight or self.grid.encode)(rows)
        if params.zero_points is not None and native.quantize_with_offsets:
            codes = native.quantize_with_offsets(rows, params.steps, params.zero_points)
            if not native.storable_offsets:
                return self.grid.with_params(codes, params)
            offsets, dtype = (
                native.storable_offsets(params.scales, params.zero_points),
                self.grid.scheme.scale_dtype,
            )
            return QuantizedWeight(codes, params.scales.to(dtype), offsets=offsets.to(dtype))
        kernel = native.quantize_on_grid
        return kernel(rows, params.steps, params.scales) if kernel else self.grid.encode(rows, params)

    def encode_input(self, x: Tensor, scale: Tensor | None = None) -> Input:
        """Round an input. `scale` is the one that the layer stores for it, if it does."""
        return self.activations(x, self.native, self.dtype, scale) if self.activations else x.to(self.dtype)

    def round_input(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        return self.decode(self.encode_input(x, scale))

    def round_straight_through(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        """Return a rounded (..., in) input, whose gradient passes straight through to x."""
        values = x.detach()
        return self.round_input(values.flatten(0, -2), scale).view_as(x).to(x.dtype) + (x - values)

    def decode(self, operand: QuantizedWeight | Input) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        return self.native.dequantize(operand) if self.native.dequantize else operand.dequantize(self.dtype)

    def product(self, x: Input, weight: QuantizedWeight) -> Tensor:
        if self.native.integer_product and isinstance(x, QuantizedActivations):
            return self.native.integer_product(x, weight)
        return self.matmul(self.decode(x), self._matrix(weight).T)

    def input_gradient(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        if self.native.input_gradient:
            return self.native.input_gradient(grad, weight)
        if self.native.rounded_gradient and int8_pays(grad, weight.codes):
            return self.native.rounded_gradient(grad, weight)
        return (self.gradient_matmul or self.matmul)(grad, self._matrix(weight))

    def weight_gradient(self, grad: Tensor, x: Input) -> Tensor:
        """Return the gradient of the rows that the weight is quantized as."""
        if isinstance(x, QuantizedActivations):
            if self.native.weight_gradient:
                return self.native.weight_gradient(grad, x)
            if self.native.rounded_gradient and int8_pays(grad, x.codes):
                return self.native.rounded_gradient(grad.T, x)
        left, right = (self.decode(x), grad) if self.layout.groups_outputs else (grad, self.decode(x))
        return (self.gradient_matmul or self.matmul)(left.T, right)

    def scale_gradient(self, grad_rows: Tensor, weight: QuantizedWeight) -> Tensor:
        return (self.native.scale_gradient or self.grid.scale_gradient)(grad_rows.contiguous(), weight)

    def _matrix(self, weight: QuantizedWeight) -> Tensor:
        return self.layout.matrix(self.layout.from_rows(self.decode(weight)))
