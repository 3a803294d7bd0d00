"""Mixture-of-experts weights, which transformers holds as stacks of (experts, out, in)."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion


def expert_stacks(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and min(parameter.shape) > 1 and "conv" not in name
    }


def stored_matrices(model: Any, key: str) -> dict[str, Tensor]:
    """The layers that a checkpoint cuts a stack into, each with the rows of the flattened stack that it gets.

    Empty if the family stores its stacks whole or transposed, for then they cannot be loaded packed.
    """
    experts, rows, _ = model.get_parameter(key).shape
    numbers = torch.arange(experts * rows, device="cpu").view(experts, rows, 1)
    parts = revert_weight_conversion(model, {key: numbers})
    if not all(name.endswith(".weight") and part.shape[1:] == (1,) for name, part in parts.items()):
        return {}
    return {name.removesuffix(".weight"): part.flatten() for name, part in parts.items()}
