"""Entries by which a reader written for transformers 4, such as mlx-lm, gets the same model from a folder.

Such a reader takes its defaults, in silence, for whatever transformers 5 has moved or renamed.
"""

import copy
import warnings
from inspect import signature
from typing import Any

from transformers import CONFIG_MAPPING

Entries = dict[str, Any]
NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def model_config(entries: Entries, kind: Any, stops: int | list[int] | None) -> Entries:
    """Add the old names to a config of class `kind`, unless that family would itself misread them."""
    entries = entries | ({"torch_dtype": entries["dtype"]} if "dtype" in entries else {})
    # Some look only here for the tokens that end generation.
    takes_list = "list" in str(signature(kind).parameters.get("eos_token_id", "list"))
    if takes_list and isinstance(stops, list) and stops != [entries.get("eos_token_id")]:
        entries["eos_token_id"] = stops
    if isinstance(text := entries.get("text_config"), dict) and text.get("model_type") in CONFIG_MAPPING:
        entries["text_config"] = model_config(text, CONFIG_MAPPING[text["model_type"]], None)
    if not (rope := entries.get("rope_parameters")):
        return entries
    both = entries | _rope_entries(rope, entries["model_type"])
    try:
        read = (kind._decode_special_floats(copy.deepcopy(one)) for one in (entries, both))
        with warnings.catch_warnings(action="ignore"):
            now, then = (kind.from_dict(one).rope_parameters for one in read)
    except KeyError:  # Gemma 4 takes the old entry for the whole, and misses the base in it
        return entries
    return both if now == then else entries


def _rope_entries(rope: Entries, family: str) -> Entries:
    scaling = dict(rope.get("full_attention") or rope)
    found = {key: scaling.pop(key) for key in NEOX_NAMES if key in scaling}
    if family.startswith("gpt_neox"):
        found = {NEOX_NAMES[key]: value for key, value in found.items()}
    if local := rope.get("sliding_attention"):
        found["rope_local_base_freq"] = local.get("rope_theta")
    return found | {"rope_scaling": None if scaling.get("rope_type", "default") == "default" else scaling}
