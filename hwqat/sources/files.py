"""The files that hold a model's weights: those that transformers reads, whatever else lies beside them."""

import json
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


def weight_files(folder: Path) -> list[Path]:
    for name in FORMS:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return sorted({folder / file for file in json.loads(index.read_bytes())["weight_map"].values()})
    return []


def side_files(folder: Path) -> list[Path]:
    """Return further weights, adapters and a processor's settings, but not a trainer's checkpoints."""
    patterns = "*.safetensors", "*head*.bin", "*/adapter_model.*", *PROCESSOR_FILES
    read = {*weight_files(folder), *(folder / name for name in (*FORMS.values(), GGML_FILE, EXTRAS_FILE))}
    found = {path for pattern in patterns for path in folder.glob(pattern)} - read
    return sorted(path for path in found if not str(path.relative_to(folder)).startswith("checkpoint"))


def stored_tensors(folder: Path) -> dict[str, Tensor]:
    """Map a folder's tensors from its files, under the names that they have there."""
    return {key: x for path in weight_files(folder) for key, x in read_tensors(path).items()}


def read_tensors(path: Path) -> dict[str, Tensor]:
    with reading(f"weights in {path.name}", str(path.parent)):
        return dict(load_state_dict(str(path)))
