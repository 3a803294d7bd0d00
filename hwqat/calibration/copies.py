"""Working copies of a float model's parts, on the device and in fp32."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hwqat.grids.grid import Grid
from hwqat.grids.layout import WeightLayout
from hwqat.grids.tensors import QuantParams
from hwqat.kernels.device import DeviceContext
from hwqat.kernels.int8_matmul import LEAST_INT8_SIDE
from hwqat.layers.dense import FastConv1D, FastLinear
from hwqat.layers.fused import use_kernels
from hwqat.layers.int8_linear import Int8Linear
from hwqat.layers.weight_quantizer import Rounding, quantizer_of


def moved(tensors: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    """Return any nest of tensors on the device, with the floats in `dtype`."""
    return tree_map_only(Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else x.dtype), tensors)


def fp32_copy(block: nn.Module, device: torch.device) -> nn.Module:
    """Return a copy on the device, made without a copy in the stored dtype on the way."""
    made = {
        id(one): nn.Parameter(one.detach().to(device, torch.float32, copy=True), one.requires_grad)
        for one in block.parameters()
        if one.is_floating_point()
    }
    return copy.deepcopy(block, made).float().to(device)


def float_copy(block: nn.Module, context: DeviceContext) -> nn.Module:
    """Return a frozen fp32 copy with the backend's kernels."""
    use_kernels(block := fp32_copy(block, context.device), context)
    return block.requires_grad_(False)


def int8_copy(block: nn.Module, context: DeviceContext) -> nn.Module:
    """Return a `float_copy` whose large layers are packed for both passes, if the backend can do that."""
    twin = float_copy(block, context)
    for name, layer in list(twin.named_modules()) if context.kernels.int8_linear else ():
        if isinstance(layer, FastLinear | FastConv1D) and min(layer.weight.shape) >= LEAST_INT8_SIDE:
            stored = block.get_parameter(f"{name}.weight")
            layout = WeightLayout(stored.shape, inputs_first=isinstance(layer, FastConv1D))
            twin.set_submodule(
                name, Int8Linear(stored.detach, layer.bias, layout, context, passes_gradients=True)
            )
    return twin


def with_kernels(block: nn.Module, context: DeviceContext) -> nn.Module:
    """Return a twin with the backend's kernels, which shares the tensors and the quantized modules."""
    quantized = [one for one in block.modules() if quantizer_of(one) or isinstance(one, Rounding)]
    twin = copy.deepcopy(block, {id(one): one for one in (*quantized, *block.parameters(), *block.buffers())})
    use_kernels(twin, context)
    return twin


def cast_keeping_codes(rows: Tensor, dtype: torch.dtype, grid: Grid, params: QuantParams | None) -> Tensor:
    """Cast a weight's rows. A value that the cast would give another code takes its own code's value."""
    if dtype == rows.dtype:
        return rows
    narrow, wanted = rows.to(dtype), grid.encode_by_rows(rows, params)
    return torch.where(
        grid.encode_by_rows(narrow, params).codes == wanted.codes, narrow, wanted.dequantize(dtype)
    )
