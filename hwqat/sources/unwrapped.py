"""The names that a wrapper's language model has on its own, as `AutoModelForCausalLM` builds it.

Many adapters were trained on that, and so were the first release's checkpoints.
"""

from collections.abc import Iterable
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from hwqat.models.structure import ModelStructure


def wrapper_paths(structure: ModelStructure) -> dict[str, str]:
    """Return where the wrapper holds each part of the causal class."""
    parts = {"model.": f"{structure.embedding.rpartition('.')[0]}.", "lm_head.": f"{structure.head}."}
    return parts if structure.towers else {}


def wrapped_name(paths: dict[str, str], name: str) -> str:
    starts = (path + f"{name}."[len(own) :] for own, path in paths.items() if f"{name}.".startswith(own))
    return next(starts, f"{name}.")[:-1]


def unwrapped_name(paths: dict[str, str], name: str) -> str:
    return wrapped_name({path: own for own, path in paths.items()}, name)


def are_unwrapped(structure: ModelStructure, keys: Iterable[str]) -> bool:
    paths = wrapper_paths(structure)
    blocks = {unwrapped_name(paths, block) for block in structure.blocks} - set(structure.modules)
    return any(key.startswith(f"{block}.") for key in keys for block in blocks)


def retarget(config: Any, structure: ModelStructure) -> None:
    """Make a peft config name those of the wrapper's layers that it matched in the language model."""
    paths = wrapper_paths(structure)
    inside = [name for name in structure.modules if f"{name}.".startswith(tuple(paths.values()))]
    names = {name: unwrapped_name(paths, name) for name in inside if not structure.is_in_tower(name)}
    if getattr(config, "target_modules", None):
        config.target_modules = {name for name in names if check_target_module_exists(config, names[name])}
    for field in "rank_pattern", "alpha_pattern":
        if values := getattr(config, field, None):
            keys = {name: get_pattern_key(values, own) for name, own in names.items()}
            moved = {name: values[key] for name, key in keys.items() if key in values}
            setattr(config, field, moved | values)
