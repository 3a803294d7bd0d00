"""Families whose files join or split weights, which transformers then tries to do to packed ones too."""

import re
from collections.abc import Collection
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion


def needs_own_names(model: Any, packed: Collection[str], has_float_experts: bool) -> bool:
    """Return whether the model must be saved under its modules' names, which no conversion matches.

    In a quantized model, transformers converts nothing rightly but packed experts.
    """
    converters = _weight_converters(model)
    if any(has_float_experts or "experts" not in one.target_patterns[0] for one in converters):
        return True
    if any(re.search(one.target_patterns[0], name) for one in _converters(model) for name in packed):
        return True
    names = revert_weight_conversion(model, {f"{name}.weight_packed": torch.empty(0) for name in packed})
    return not all(name.endswith(".weight_packed") for name in names)


def unloadable(model: Any, packed: Collection[str]) -> str | None:
    """Return a float weight that transformers converts under any name, and so cannot load if quantized."""
    keys = "\n".join(f"{name}.weight" for name in packed)
    for one in _weight_converters(model):
        source, target = one._original_source_patterns[0], one._original_target_patterns[0]
        is_inevitable = one.target_patterns[1:] or re.fullmatch(source, target)
        if is_inevitable and not re.search(f"{target}$", keys, re.MULTILINE):
            return str(source).replace("\\", "")
    return None


def _converters(model: Any) -> list[Any]:
    return [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightConverter)]


def _weight_converters(model: Any) -> list[Any]:
    found = _converters(model)
    return [one for one in found if all(x.endswith(".weight") for x in one._original_source_patterns)]
