"""Layers whose weights stay packed: for inference, and as the frozen base of QLoRA."""

from functools import cached_property
from typing import Any

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from torch import Tensor, nn

from hwqat.backend.hook_results import Matmul
from hwqat.grids.reference import QuantizedWeight, quantize_weight
from hwqat.grids.schemes import Scheme
from hwqat.kernels.layer_kernels import LayerKernels
from hwqat.layers.dense import finish, rows


class PackedLinear(nn.Module):
    """Inference only, on the device that `weight` is on."""

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None, kernels: LayerKernels) -> None:
        super().__init__()
        self.register_parameter("bias", bias)
        self.packed_bytes = weight.codes.numel() * kernels.scheme.weight_bits // 8 + weight.scales.nbytes
        self.packed_bytes += 0 if weight.zero_points is None else weight.zero_points.nbytes
        self._dtype = kernels.dtype
        self.product = kernels.pack(weight)

    def forward(self, x: Tensor) -> Tensor:
        bias: Any = self.bias
        return finish(self.product(rows(x).to(self._dtype)), x, bias)


class PackedTable(nn.Module):
    """An embedding or a head that holds codes."""

    table: QuantizedWeight
    _dtype: torch.dtype

    def expand(self) -> Tensor:
        return self.table.dequantize(self._dtype)

    @cached_property
    def weight(self) -> Tensor:
        """For the few models whose own code looks at it. They do so for every token, so it is kept."""
        return self.expand()


class PackedEmbedding(PackedTable):
    def __init__(self, table: QuantizedWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self.table = table
        self._dtype = dtype

    def forward(self, ids: Tensor) -> Tensor:
        return self.table.rows(ids.flatten()).dequantize(self._dtype).view(*ids.shape, -1)


class PackedHead(PackedLinear, PackedTable):
    def __init__(self, table: QuantizedWeight, bias: nn.Parameter | None, kernels: LayerKernels) -> None:
        super().__init__(table, bias, kernels)
        self.table = table
        self.out_features = len(table.codes)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "FrozenLinear") -> Tensor:
        ctx.layer = layer
        return layer.matmul(x, layer.expand(x.dtype).T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.matmul(grad, ctx.layer.expand(grad.dtype)), None


class FrozenLinear(nn.Module):
    """Passes gradients to its input, and expands its weight only for the moment of each product."""

    def __init__(self, layer: Any, scheme: Scheme, matmul: Matmul, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = layer.weight.shape
        quantized = quantize_weight(layer.weight, scheme)
        if layer.weight.is_meta:  # packing looks at values
            words = quantized.codes[:, :: 32 // scheme.weight_bits].int()
        else:
            words = pack_to_int32(quantized.codes, scheme.weight_bits)
        self.words = nn.Parameter(words, requires_grad=False)
        self.scales = nn.Parameter(quantized.scales, requires_grad=False)
        self.register_parameter("bias", layer.bias)
        self.bits = scheme.weight_bits
        self.matmul = matmul
        self._dtype = dtype

    def expand(self, dtype: torch.dtype) -> Tensor:
        codes = unpack_from_int32(self.words, self.bits, torch.Size((self.out_features, self.in_features)))
        return QuantizedWeight(codes, self.scales).dequantize(dtype)

    @property
    def weight(self) -> Tensor:
        """For DoRA's norms, and for merging."""
        return self.expand(torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        bias: Any = self.bias
        return finish(_FrozenProduct.apply(rows(x).to(self._dtype), self), x, bias)


def weight_bytes(model: nn.Module) -> int:
    """Of a model whose layers may be packed. A tied table counts once."""
    modules = list(model.modules())
    heads = [module.table for module in modules if isinstance(module, PackedHead)]
    sizes = [parameter.nbytes for parameter in model.parameters()]
    sizes += [module.packed_bytes for module in modules if isinstance(module, PackedLinear)]
    for module in modules:
        if isinstance(module, PackedEmbedding) and all(module.table is not head for head in heads):
            sizes += [module.table.codes.nbytes, module.table.scales.nbytes]
    return sum(sizes)
