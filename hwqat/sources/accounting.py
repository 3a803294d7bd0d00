"""Holding a model's files against the model that its config describes: each tensor has a place."""

import re
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from hwqat.errors import UserError, first_few
from hwqat.models.spec import ModelSpec, quiet
from hwqat.sources.foreign import ACTIVATION_SCALES

# What older libraries saved beside the weights, and the model now computes for itself.
CONSTANTS = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|scale_attn|_float_tensor"
    r"|embed_positions|_extra_state)$"
)
EXPERT = re.compile(r"experts\.(\d+\.|\w*proj)")


def check_tensors(spec: ModelSpec, stored: Mapping[str, Tensor], packed: bool) -> None:
    """Refuse files whose tensors do not match the model, by their names and shapes alone.

    If `packed`, layers are stored in parts, whose shapes are their own.
    This is transformers' loader without its last step, which hides whole towers and heads from its report.
    """
    model, structure = spec.skeleton(), spec.structure
    blanks = {key: x.to("meta") for key, x in stored.items() if not is_constant(key, x)}
    if packed:  # experts lie as the quantizer cuts them up, and are counted when it loads them
        whole = {re.sub(r"\.weight_\w+$", ".weight", key): x for key, x in blanks.items()}
        whole = {key: x for key, x in whole.items() if not ACTIVATION_SCALES.search(key)}
        blanks = {key: x for key, x in whole.items() if not (structure.experts and EXPERT.search(key))}
    how = LoadStateDictConfig(device_map={"": "meta"}, weight_mapping=get_model_conversion_mapping(model))
    with quiet():
        found, _ = convert_and_load_state_dict_in_model(model, blanks, how)

    if left := sorted(found.unexpected_keys - dict(model.named_buffers()).keys()):
        raise UserError(
            f"{spec.name} has {len(left)} tensors that {type(model).__name__} has no place for, and that "
            f"would be lost ({_examples(left)}). Give it the config.json that was saved with these weights."
        )
    present = {structure.ties.get(key, key) for key in structure.shapes.keys() - found.missing_keys}
    excused = [*(model._keys_to_ignore_on_load_missing or ()), *([EXPERT] if packed else [])]
    absent = [key for key in structure.keys if key not in present]
    check_none_missing(spec.name, [key for key in absent if not any(re.search(one, key) for one in excused)])
    if found.mismatched_keys and not packed:
        key, shape, wanted = min(found.mismatched_keys)
        raise UserError(
            f"{spec.name} stores {key} as {list(shape)}, and its config.json makes it {list(wanted)}. "
            "Give it the config.json that was saved with these weights."
        )


def check_none_missing(name: str, keys: Collection[str]) -> None:
    if keys:
        raise UserError(
            f"{name} lacks {len(keys)} of its weights ({first_few(sorted(keys))}). "
            "Save or download it again, with its own config.json."
        )


def has_own_head(spec: ModelSpec, stored: Mapping[str, Tensor]) -> bool:
    """Return whether the files' head differs from the embedding it is tied to. transformers keeps both."""

    def find(key: str) -> Tensor | None:  # GPT-2's files leave out the first part of a name
        return stored.get(key, stored.get(key.partition(".")[2]))

    pairs = [(find(key), find(first)) for key, first in spec.structure.ties.items()]
    return any(a is not None and b is not None and not torch.equal(a, b) for a, b in pairs)


def is_constant(key: str, x: Tensor) -> bool:
    is_mask = key.endswith(".bias") and x.ndim == 4  # as GPT-2's attention has
    return is_mask or bool(CONSTANTS.search(key))


def _examples(keys: Iterable[str]) -> str:
    """Name a few of the keys, with one from each part of the model first."""
    parts = {tuple(key.split(".")[:2]): key for key in sorted(keys, reverse=True)}
    return first_few(list(dict.fromkeys([*sorted(parts.values()), *keys])), 5)
