"""A training step's matmuls from codes: `product.c`, `float_product.c` and `int8_gradients.c`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hwqat.plugin import QuantizedActivations, QuantizedWeight, Scheme, split_scales
from hwqat_cpu.library import Library, floating, require

MAX_GROUP = 1 << 15  # so that a group's integer sum fits in 32 bits


@dataclass(frozen=True)
class Matmuls:
    library: Library
    scheme: Scheme
    dtype: torch.dtype

    def product(self, x: QuantizedActivations, weight: QuantizedWeight) -> Tensor:
        (tokens, width), (rows, groups) = x.codes.shape, weight.scales.shape
        require(weight.codes.shape == (rows, width), f"tokens of {weight.codes.shape[1]} values")
        out = torch.empty(tokens, rows, dtype=self.dtype)
        operands = x.codes, x.scales, x.zero_points, weight.codes, weight.scales.float(), out
        sizes = tokens, rows, width, groups, self.scheme.weight_bits
        self.library.call("integer_product", *operands, *sizes, self.dtype)
        return out

    def input_gradient(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        return self._float_product(grad, weight, transposed=False)

    def weight_gradient(self, grad: Tensor, x: QuantizedActivations) -> Tensor:
        return self._float_product(grad, x, transposed=True)

    def _float_product(
        self, a: Tensor, b: QuantizedWeight | QuantizedActivations, transposed: bool
    ) -> Tensor:
        rows, depth = a.T.shape if transposed else a.shape
        require((depth, a.dtype) == (len(b.codes), torch.float32), "an fp32 gradient of the layer's size")
        out = torch.empty(rows, b.codes.shape[1], dtype=torch.float32)
        left = a, rows, *((1, rows) if transposed else (depth, 1))
        right = b.codes, b.scales.float(), b.zero_points, b.scales.shape[1]
        self.library.call("float_product", *left, out, depth, out.shape[1], *right)
        return out

    def int8_input_gradient(self, grad: Tensor, weight: QuantizedWeight, noise: Tensor) -> Tensor:
        (rows, width), tokens = weight.codes.shape, len(grad)
        require((grad.shape[1], len(noise)) == (rows, tokens + 2 * rows + width), "the layer's sizes")
        reach, ratios = split_scales(weight, self.scheme)
        out = torch.empty(tokens, width, dtype=self.dtype)
        operands = grad.to(self.dtype), weight.codes, ratios, reach, noise, out
        self.library.call("int8_input_gradient", *operands, tokens, rows, width, ratios.shape[1], self.dtype)
        return out

    def int8_weight_gradient(self, grad: Tensor, x: QuantizedActivations, noise: Tensor) -> Tensor:
        grad, (tokens, width), rows = floating(grad), x.codes.shape, grad.shape[1]
        require((len(grad), len(noise)) == (tokens, tokens + rows), "the layer's sizes")
        out = torch.empty(rows, width, dtype=torch.float32)
        operands = grad, x.codes, x.scales, x.zero_points, noise, out
        self.library.call("int8_weight_gradient", *operands, tokens, rows, width, grad.dtype)
        return out
