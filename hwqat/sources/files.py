"""The files that hold a model's weights: those that transformers reads, whatever else lies beside them."""

import json
import re
from pathlib import Path

from torch import Tensor
from transformers.modeling_utils import load_state_dict

from hwqat.sources.reading import reading

# For a model and for an adapter. Many repositories have both forms, and transformers takes the first.
FORMS = {"model.safetensors": "adapter_model.safetensors", "pytorch_model.bin": "adapter_model.bin"}
GGML_FILE = "model.ggml.safetensors"  # under the usual name, transformers would try to load it
SINGLE_FILE = "model.safetensors"
EXTRAS_FILE = "extra.safetensors"
LEGACY_TEMPLATE = "chat_template.json"  # a processor's, which wins over its tokenizer's
PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
# What wrappers put into the names of a state dict: around any module, and around the whole model.
INNER_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|(checkpoint|fsdp)_wrapped_module|forward_module)\.")
OUTER_WRAPPERS = "module.", "base_model.model."


def weight_files(folder: Path) -> list[Path]:
    for name in FORMS:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return sorted({folder / file for file in json.loads(index.read_bytes())["weight_map"].values()})
    return []


def stored_tensors(folder: Path) -> dict[str, Tensor]:
    """Map a folder's tensors from its files, under the names that they have there, less any wrapper's."""
    stored = _as_named(folder)
    return dict(zip(_plain_names(list(stored)), stored.values(), strict=True))


def has_wrapped_names(folder: Path) -> bool:
    """Return whether the weights were saved from under a wrapper, as of torch.compile, DDP or FSDP."""
    return (names := list(_as_named(folder))) != _plain_names(names)


def _as_named(folder: Path) -> dict[str, Tensor]:
    return {key: x for path in weight_files(folder) for key, x in read_tensors(path).items()}


def _plain_names(names: list[str]) -> list[str]:
    plain = [INNER_WRAPPERS.sub("", name) for name in names]
    while plain and (
        outer := next((one for one in OUTER_WRAPPERS if all(n.startswith(one) for n in plain)), "")
    ):
        plain = [name.removeprefix(outer) for name in plain]
    return plain if len(set(plain)) == len(plain) else names


def read_tensors(path: Path) -> dict[str, Tensor]:
    with reading(f"weights in {path.name}", str(path.parent)):
        return dict(load_state_dict(str(path)))
