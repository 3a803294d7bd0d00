"""Further heads in a model's files, such as those that predict several tokens. A result keeps them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from hwqat.sources.files import EXTRAS_FILE, SINGLE_FILE, weight_files

HEADS = re.compile(r"\w*heads?|mtp\w*|medusa\w*|draft\w*|score")


def extra_keys(model: Any, stored: Mapping[str, Tensor]) -> list[str]:
    """Return the keys of heads at the top, and of parts and blocks that the family says it passes over.

    Any other tensor without a place is unexplained, and the model may compute something else without it.
    """
    mapping = get_model_conversion_mapping(model)
    renamings = [one for one in mapping if isinstance(one, WeightRenaming)]
    converters = [one for one in mapping if not isinstance(one, WeightRenaming)]
    state, modules = model.state_dict(), dict(model.named_modules())
    parts = {key.partition(".")[0] for key in (*modules, *state, *model.base_model.state_dict())}
    parts |= {model.base_model_prefix, *model.base_model._modules}
    passed_over = model._keys_to_ignore_on_load_unexpected or ()

    def is_extra(key: str) -> bool:
        name = rename_source_key(key, renamings, converters, model.base_model_prefix, state)[0]
        is_passed_over = any(re.search(one, name) for one in passed_over)
        if (top := name.partition(".")[0]) not in parts:
            return is_passed_over or bool(HEADS.fullmatch(top))
        block = re.match(r".*?\.\d+\b", name)
        return bool(block and block[0] not in modules and is_passed_over)

    return list(filter(is_extra, stored))


def write_extras(extras: Mapping[str, Tensor], folder: Path) -> None:
    """Write the extras to a file of their own, which an index lists beside any in transformers' form."""
    files = weight_files(folder)
    save_file({key: x.contiguous() for key, x in extras.items()}, folder / EXTRAS_FILE, {"format": "pt"})
    if files == [folder / SINGLE_FILE]:  # under that name it would hide the index
        files = [files[0].rename(folder / "model-00001-of-00001.safetensors")]
    if files:
        write_index([*files, folder / EXTRAS_FILE])


def write_index(files: list[Path]) -> None:
    where: dict[str, str] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            where |= dict.fromkeys(file.keys(), path.name)
    index = {"metadata": {"total_size": sum(path.stat().st_size for path in files)}, "weight_map": where}
    files[0].with_name(f"{SINGLE_FILE}.index.json").write_text(json.dumps(index, indent=2) + "\n")
