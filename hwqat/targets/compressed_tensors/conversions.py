"""Families whose files join or split weights, which transformers then tries to do to packed ones too."""

import re
from collections.abc import Collection
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion


def needs_own_names(model: Any, layers: Collection[str]) -> bool:
    """Whether it must be saved under its modules' names, which no conversion matches, with those packed."""
    if any("experts" not in one.target_patterns[0] for one in _converters(model)):
        return True
    names = revert_weight_conversion(model, {f"{name}.weight_packed": torch.empty(0) for name in layers})
    return not all(name.endswith(".weight_packed") for name in names)


def unloadable_split(model: Any, packed: Collection[str]) -> str | None:
    """A float weight that the family's files hold as one. transformers fails on such a family at once."""
    keys = "\n".join(f"{name}.weight" for name in packed)
    for one in _converters(model):
        if one.target_patterns[1:] and not re.search(
            f"{one._original_target_patterns[0]}$", keys, re.MULTILINE
        ):
            return str(one.source_patterns[0])
    return None


def _converters(model: Any) -> list[Any]:
    converters = (one for one in get_model_conversion_mapping(model) if isinstance(one, WeightConverter))
    return [one for one in converters if all(x.endswith(".weight") for x in one._original_source_patterns)]
