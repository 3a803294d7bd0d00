"""Llama 4's stacks of experts, which transformers loads into a quantized model only as separate layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def is_split(skeleton: Any, key: str) -> bool:
    return type(skeleton.get_submodule(key.rpartition(".")[0])).__name__ == "Llama4TextExperts"


def split(key: str, stack: Tensor) -> dict[str, Tensor]:
    """Split an (experts, in, out) stack into each layer's (out, in) weight."""
    names = _names(key, len(stack))
    parts = stack.mT.flatten(0, 1).chunk(len(names))
    return {name: part.clone() for name, part in zip(names, parts, strict=True)}


def joined(key: str, experts: int, state: Mapping[str, Tensor]) -> Tensor:
    rows = torch.cat([state[name] for name in _names(key, experts)])
    return rows.view(experts, -1, rows.shape[1]).mT.contiguous()


def _names(key: str, experts: int) -> list[str]:
    owner, _, attribute = key.rpartition(".")
    return [f"{owner}.{number}.{part}.weight" for number in range(experts) for part in PARTS[attribute]]
