"""Whether a model's weights hold an adapter already. Trainers leave both kinds beside their adapter."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from peft.utils.other import get_pattern_key
from torch import Tensor

from hwqat.sources.files import stored_tensors, weight_files
from hwqat.sources.location import Location
from hwqat.sources.saved_adapter import PREFIX, SavedAdapter

TORCHTUNE_FILE = "adapter_model.pt"  # torchtune writes it beside the merged weights
LEAST_LAYERS = 4
STANDARD_ERRORS = 4
Tensors = Mapping[str, Tensor]


def differs_from_base_by(adapter: SavedAdapter, folder: Path) -> bool | None:
    """Return whether the weights are the adapter's own base with it merged. None if that is not at hand."""
    if (base := _base_folder(adapter)) is None:
        return None
    if base.samefile(folder):
        return False
    ours, theirs = stored_tensors(folder), stored_tensors(base)
    sums = [
        ((ours[key].float() - theirs[key].float()).mul(change).sum(), change.square().sum())
        for key, change in _changes(adapter, ours)
        if key in theirs and theirs[key].shape == change.shape and theirs[key].is_floating_point()
    ]
    if sums:
        return bool(sum(along for along, _ in sums) > sum(whole for _, whole in sums) / 2)
    return False if all(key in theirs and x.equal(theirs[key]) for key, x in ours.items()) else None


def holds_adapter(adapter: SavedAdapter, folder: Path) -> bool | None:
    """Return whether the weights in `folder` have the adapter merged, or None if nothing tells.

    Without the base to compare with, each weight is projected on the adapter's change to it. That gives
    about 1 if the change is in it, and about 0 if not, but the base itself may drown the difference.
    """
    if (known := differs_from_base_by(adapter, folder)) is not None:
        return known
    if (folder / TORCHTUNE_FILE).is_file():
        return True
    stored = stored_tensors(folder)
    shares = torch.tensor(
        [
            stored[key].float().mul(change).sum() / change.square().sum()
            for key, change in _changes(adapter, stored)
        ]
    )
    if len(shares) < LEAST_LAYERS:
        return None
    margin = STANDARD_ERRORS * shares.std() / len(shares) ** 0.5
    fitting = [share for share in (False, True) if abs(shares.mean() - float(share)) <= max(margin, 0.1)]
    return fitting[0] if len(fitting) == 1 else None


def _base_folder(adapter: SavedAdapter) -> Path | None:
    """Return the folder of the base that the adapter names, if its weights need no download."""
    name = os.path.expanduser(adapter.config.base_model_name_or_path or "")
    at = Location.at_hand(name, "config.json", adapter.config.revision)
    files = weight_files(Path(at.name)) if at else []
    return Path(at.name) if at and files and all(map(Path.is_file, files)) else None


def _changes(adapter: SavedAdapter, stored: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Yield the key of each matrix that a LoRA adapter changes, and what it adds to that."""
    config, tensors = adapter.config, adapter.tensors
    for name in (key.removesuffix(".lora_A.weight") for key in tensors if key.endswith(".lora_A.weight")):
        a, b, layer = (
            tensors[f"{name}.lora_A.weight"],
            tensors.get(f"{name}.lora_B.weight"),
            name.removeprefix(PREFIX),
        )
        if b is None or a.ndim != 2 or b.shape[-1] != len(a) or not b.any():
            continue
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, layer), config.lora_alpha)
        change = b.float() @ a.float() * alpha / (math.sqrt(len(a)) if config.use_rslora else len(a))
        change = change.T if config.fan_in_fan_out else change
        # Files often have other names than the model for what holds its blocks.
        ending = "." + re.sub(r"^.*?(?=\w+\.\d+\.)", "", f"{layer}.weight")
        keys = [key for key, x in stored.items() if f".{key}".endswith(ending) and x.shape == change.shape]
        if len(keys) == 1:
            yield keys[0], change
