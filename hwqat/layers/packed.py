"""Layers whose weights stay packed: for inference, and as the frozen base of QLoRA."""

from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from hwqat.grids.tensors import QuantizedWeight
from hwqat.kernels.layer_kernels import LayerKernels
from hwqat.layers.dense import finish, rows
from hwqat.layers.shardable_bytes import as_bytes, as_floats


class _ExpandingProduct(torch.autograd.Function):
    """Expands the weight again in the backward pass, where autograd would keep it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "PackedLinear") -> Tensor:
        ctx.layer = layer
        return layer.kernels.matmul(layer.round_input(x), layer.matrix(x.dtype).T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.kernels.matmul(grad, ctx.layer.matrix(grad.dtype)), None


class PackedLinear(nn.Module):
    """Runs the backend's packed kernel, or else expands its weight for the moment of each product.

    A `shardable` layer always does the latter: it holds parameters, which FSDP can shard and the kernel's
    own layout is not, and it passes gradients to its input.
    """

    bias: nn.Parameter | None
    input_scale: Tensor | None
    """The scale that its scheme stores for the inputs, if any."""

    def __init__(self, weight: QuantizedWeight, bias: Any, kernels: LayerKernels, shardable: bool) -> None:
        super().__init__()
        self.register_buffer("input_scale", None, persistent=False)
        self.register_parameter("bias", bias)
        self.kernels = kernels
        height, width = weight.codes.shape
        self.out_features, self.in_features = kernels.layout.features
        self.packed_bytes = round(height * width * kernels.grid.bits_per_weight(width) / 8)
        pack = None if shardable else kernels.native.packed_linear
        self.native = pack(weight) if pack else None
        self._device = weight.codes.device
        self._blank = weight.to(torch.device("meta"))
        parts = {} if pack else replace(weight, codes=kernels.grid.pack(weight.codes)).parts()
        narrow = [name for name, x in parts.items() if shardable and x.itemsize == 1]
        self._bytes = {name: (parts[name].shape[1], parts[name].dtype) for name in narrow}
        for name, part in parts.items():
            part = as_floats(part) if name in self._bytes else part.contiguous()  # as FSDP needs it
            setattr(self, name, nn.Parameter(part, False) if shardable else nn.Buffer(part, persistent=False))

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """Return the weight's values as (out, in)."""
        parts = {name: getattr(self, name) for name in self._blank.parts()}
        parts |= {name: as_bytes(parts[name], *form) for name, form in self._bytes.items()}
        parts["codes"] = self.kernels.grid.unpack(parts["codes"], self._blank.codes.shape[1])
        layout = self.kernels.layout
        return layout.matrix(layout.from_rows(replace(self._blank, **parts).dequantize(dtype)))

    @property
    def weight(self) -> Tensor:
        """The float weight, for DoRA's norms, for merging, and for the few models that look at it."""
        return self._from_kernel if self.native else self.matrix(torch.float32)

    @cached_property
    def _from_kernel(self) -> Tensor:
        """The weight, as the kernel's product with an identity, which no rounding to int8 changes."""
        assert self.native is not None
        return self.native(torch.eye(self.in_features, dtype=self.kernels.dtype, device=self._device)).T

    def round_input(self, x: Tensor) -> Tensor:
        return self.kernels.round_input(x, self.input_scale)

    def product(self, x: Tensor) -> Tensor:
        if self.native is None:
            return cast(Tensor, _ExpandingProduct.apply(x, self))
        # The kernel rounds its input if the scheme does so by token, and knows of no other way.
        return self.native(x if self.kernels.grid.rounds_tokens else self.round_input(x))

    def forward(self, x: Tensor) -> Tensor:
        return finish(self.product(rows(x).to(self.kernels.dtype)), x, self.bias)


class _PackedVocabulary(nn.Module):
    """An embedding or a head that holds codes."""

    quantized: QuantizedWeight
    dtype: torch.dtype

    @cached_property
    def weight(self) -> Tensor:
        """The float weight, kept because the few models that look at it do so for every token."""
        return self.quantized.dequantize(self.dtype)


class PackedEmbedding(_PackedVocabulary):
    def __init__(self, quantized: QuantizedWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self.quantized, self.dtype = quantized, dtype

    def forward(self, ids: Tensor) -> Tensor:
        return self.quantized.rows(ids.flatten()).dequantize(self.dtype).view(*ids.shape, -1)


class PackedHead(_PackedVocabulary, PackedLinear):
    def __init__(self, quantized: QuantizedWeight, bias: Any, kernels: LayerKernels, shardable: bool) -> None:
        super().__init__(quantized, bias, kernels, shardable)
        self.quantized, self.dtype = quantized, kernels.dtype


def weight_bytes(model: nn.Module) -> int:
    """Return the size of a model that is loaded for inference. A tied embedding counts once."""
    modules = list(model.modules())
    heads = [module.quantized for module in modules if isinstance(module, PackedHead)]
    sizes = [parameter.nbytes for parameter in model.parameters()]
    sizes += [module.packed_bytes for module in modules if isinstance(module, PackedLinear)]
    for module in modules:
        if isinstance(module, PackedEmbedding) and all(module.quantized is not head for head in heads):
            sizes += [part.nbytes for part in module.quantized.parts().values()]
    return sum(sizes)
