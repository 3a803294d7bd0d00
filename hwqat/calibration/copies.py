"""Working copies of a float model's parts, on the device and in fp32."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hwqat.kernels.device import DeviceContext
from hwqat.layers.dense import FastLinear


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
    """A frozen one, with the backend's matmul."""
    block = fp32_copy(block, context.device)
    for inner, module in list(block.named_modules()):
        if inner and type(module) is nn.Linear:
            block.set_submodule(inner, FastLinear(module, context.matmul, context.dtype))
    return block.requires_grad_(False)
