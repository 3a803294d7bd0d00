"""peft's LoRA layers, seen as a weight and an update to merge into it."""

from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn


class Adapter(NamedTuple):
    """The update `scaling * b @ a`, for a of (rank, in) and b of (out, rank)."""

    a: Tensor
    b: Tensor
    scaling: float

    @classmethod
    def of(cls, layer: Any) -> "Adapter | None":
        """Return the adapter that a module applies, if it is a LoRA layer and applies one."""
        if not isinstance(layer, lora.Linear) or layer.disable_adapters or layer.merged:
            return None
        name = next((name for name in layer.active_adapters if name in layer.lora_A), None)
        return name and cls(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])


def base_layer(module: nn.Module) -> Any:
    """Return the layer that an adapter wraps, or else the module itself."""
    return module.base_layer if isinstance(module, lora.Linear) else module


def merge(weight: Tensor, adapter: Adapter | None, inputs_first: bool) -> Tensor:
    """Return W + BA in fp32. Training and saving both come here, and so see the same bits."""
    if adapter is None:
        return weight
    left, right = (adapter.a.T, adapter.b.T) if inputs_first else (adapter.b, adapter.a)
    with torch.autocast(weight.device.type, enabled=False):
        return torch.addmm(weight.float(), left.float(), right.float(), alpha=adapter.scaling)


@torch.no_grad()
def merged_weight(module: Any) -> Tensor:
    """Return the weight that a module computes with, its LoRA or DoRA adapter included."""
    weight: Tensor = base_layer(module).weight.detach()
    if (adapter := Adapter.of(module)) is None:
        return weight
    if adapter.b.any():  # else no copy of the weight is needed
        weight = merge(weight, adapter, module.fan_in_fan_out)
    magnitudes = module.lora_magnitude_vector
    for lengths in (magnitudes[name] for name in magnitudes if name in module.active_adapters):
        inputs, weight = 0 if module.fan_in_fan_out else 1, weight.float()
        norms = weight.square().sum(inputs, keepdim=True).sqrt()
        weight = weight * (lengths.weight.unsqueeze(inputs) / norms)
    return weight
