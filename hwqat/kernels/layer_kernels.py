"""The one interface through which a quantized layer computes, whichever kernels its backend has."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hwqat.backend.hook_results import Matmul, QuantKernels
from hwqat.grids.activations import fake_quantize_activations, fake_quantize_blocks, quantize_activations
from hwqat.grids.grid import Grid
from hwqat.grids.tensors import QuantizedActivations, QuantizedWeight, QuantParams, Tensors


@dataclass(frozen=True)
class Rounded(Tensors):
    """An operand as floats: from a backend that gives no codes, or an input that its scheme leaves alone."""

    values: Tensor
    scales: Tensor | None = None


Operand = QuantizedWeight | QuantizedActivations | Rounded
REFERENCE = QuantKernels(name="reference")


@dataclass(frozen=True)
class LayerKernels:
    """A backend's checked kernels for one scheme and shape, with the reference in every gap."""

    grid: Grid
    dtype: torch.dtype
    matmul: Matmul
    native: QuantKernels
    from_codes: bool
    """Whether operands are codes. They are not where the backend has only kernels that round to floats."""
    transposed: bool = False
    """Whether the weight is (in, out), and is quantized as that."""
    input_block: int = 0
    """If not 0, the runtime rounds the input to int8 in blocks of so many, and so does training."""

    def __deepcopy__(self, _: object) -> "LayerKernels":
        return self

    def encode(self, weight: Tensor, params: QuantParams | None = None) -> Operand:
        native, weight = self.native, weight.contiguous()
        by_range: Any = native.quantize_weight if self.from_codes else native.fake_quantize_weight
        on_grid: Any = native.quantize_on_grid if self.from_codes else native.fake_quantize_on_grid
        if params and params.zero_points is not None and native.quantize_with_offsets:
            return self.grid.with_params(
                native.quantize_with_offsets(weight, params.spacing, params.zero_points), params
            )
        if params:
            found = (
                on_grid(weight, params.spacing, params.scales)
                if on_grid
                else self.grid.encode(weight, params)
            )
        else:
            found = by_range(weight) if by_range else self.grid.encode(weight)
        return Rounded(found, params.scales if params else None) if isinstance(found, Tensor) else found

    def encode_input(self, x: Tensor) -> Operand:
        if not (self.from_codes and self.grid.rounds_activations):
            return Rounded(self.round_input(x))
        kernel = self.native.quantize_activations
        return kernel(x) if kernel else quantize_activations(x, self.grid.scheme)

    def round_input(self, x: Tensor) -> Tensor:
        if size := self.input_block:
            blocks = self.native.fake_quantize_blocks
            return blocks(x.contiguous(), size) if blocks else fake_quantize_blocks(x, size, self.dtype)
        kernel = self.native.fake_quantize_activations
        return kernel(x) if kernel else fake_quantize_activations(x, self.grid.scheme, self.dtype)

    def decode(self, operand: Operand) -> Tensor:
        if isinstance(operand, Rounded):
            return operand.values
        return self.native.dequantize(operand) if self.native.dequantize else operand.dequantize(self.dtype)

    def product(self, x: Operand, weight: Operand) -> Tensor:
        kernel = self.native.integer_product
        if kernel and isinstance(x, QuantizedActivations) and isinstance(weight, QuantizedWeight):
            return kernel(x, weight)
        return self.matmul(self.decode(x), self._matrix(weight).T)

    def input_gradient(self, grad: Tensor, weight: Operand) -> Tensor:
        if self.native.input_gradient and isinstance(weight, QuantizedWeight):
            return self.native.input_gradient(grad, weight)
        return self.matmul(grad, self._matrix(weight))

    def weight_gradient(self, grad: Tensor, x: Operand) -> Tensor:
        if self.native.weight_gradient and isinstance(x, QuantizedActivations):
            return self.native.weight_gradient(grad, x)
        return self.matmul(self.decode(x).T, grad) if self.transposed else self.matmul(grad.T, self.decode(x))

    def scale_gradient(self, grad_weight: Tensor, weight: Operand) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            return (self.native.scale_gradient or self.grid.scale_gradient)(grad_weight.contiguous(), weight)
        assert weight.scales is not None
        return self.decode(weight).mul(grad_weight).view(*weight.scales.shape, -1).sum(-1) / weight.scales

    def _matrix(self, weight: Operand) -> Tensor:
        return self.decode(weight).T if self.transposed else self.decode(weight)
