"""The names that vLLM gives a model's layers: those in its files, with siblings fused into one."""

import re
from collections.abc import Collection
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

# From the `packed_modules_mapping` of vLLM's model classes.
FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "w13": ["w1", "w3"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
}


def stored_names(skeleton: Any, layers: Collection[str]) -> dict[str, str]:
    """Return each layer's name in the files, which for some families is not that of its module."""
    marks = {f"{layer}.weight": torch.tensor(number) for number, layer in enumerate(layers)}
    ordered, found = list(layers), revert_weight_conversion(skeleton, marks)
    return {ordered[int(mark)]: name.removesuffix(".weight") for name, mark in found.items()}


def fused_name(layer: str, layers: Collection[str]) -> str:
    owner, _, own = layer.rpartition(".")
    if re.search(r"experts\.\d+$", owner):  # vLLM asks about an expert's matrices one by one
        return layer
    for fused, parts in FUSED.items():
        if own in parts and all(f"{owner}.{part}" in layers for part in parts):
            return f"{owner}.{fused}"
    return layer


def siblings(layers: Collection[str]) -> list[list[str]]:
    """Return the sets of layers that vLLM runs as one. A block's experts are such a set too."""
    sets: dict[str, list[str]] = {}
    for layer in layers:
        sets.setdefault(re.sub(r"(?<=experts)\.\d+\.\w+$", "", fused_name(layer, layers)), []).append(layer)
    return [names for names in sets.values() if names[1:]]
