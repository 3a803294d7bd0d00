"""Working copies of a float model's parts, on the device and in fp32."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hwqat.kernels.device import DeviceContext
from hwqat.layers.fused import use_kernels
from hwqat.layers.qat_linear import QatLinear
from hwqat.layers.qat_weights import weight_rounding


def moved(tensors: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    """Any nest of them. The floats get the `dtype`."""
    return tree_map_only(Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else x.dtype), tensors)


def fp32_copy(block: nn.Module, device: torch.device) -> nn.Module:
    """With no copy in the stored dtype on the way."""
    made = {
        id(one): nn.Parameter(one.detach().to(device, torch.float32, copy=True), one.requires_grad)
        for one in block.parameters()
        if one.is_floating_point()
    }
    return copy.deepcopy(block, made).float().to(device)


def float_copy(block: nn.Module, context: DeviceContext) -> nn.Module:
    """A frozen one, with the backend's kernels."""
    use_kernels(block := fp32_copy(block, context.device), context)
    return block.requires_grad_(False)


def with_kernels(block: nn.Module, context: DeviceContext) -> nn.Module:
    """A twin with the backend's kernels, which shares the block's tensors and its quantized modules."""
    quantized = [one for one in block.modules() if isinstance(one, QatLinear) or weight_rounding(one)]
    twin = copy.deepcopy(block, {id(one): one for one in (*quantized, *block.parameters(), *block.buffers())})
    use_kernels(twin, context)
    return twin
