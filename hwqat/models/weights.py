"""A model's tensors as an export needs them: quantized weights as their codes, the rest as they are."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from hwqat.grids.reference import QuantizedWeight
from hwqat.models.source import ModelSource, quiet
from hwqat.targets.compressed_tensors.experts import expert_stacks, stored_matrices
from hwqat.targets.compressed_tensors.layout import Coded, loaded_layers, read_tensors


@dataclass(frozen=True)
class Contents:
    source: ModelSource
    skeleton: Any
    tensors: dict[str, Tensor | Coded]
    """By the float model's keys, and a tied one once."""
    generation: Any

    @classmethod
    def of(cls, source: ModelSource) -> "Contents":
        skeleton = source.skeleton()
        model = source.load_stored(source.dtype) if source.schemes else source.load_float(source.dtype)
        found: dict[str, Tensor | Coded] = dict(model.state_dict())
        found |= {f"{name}.weight": coded for name, coded in loaded_layers(model, source.schemes)}
        for key in expert_stacks(skeleton):
            if source.schemes and key in source.schemes.exceptions:
                found[key] = Coded(source.schemes.of(key), _stack_codes(source, skeleton, key), "experts")
        first_keys: dict[int, str] = {}
        for key, blank in skeleton.state_dict(keep_vars=True).items():
            first_keys.setdefault(id(blank), key)
        return cls(
            source, skeleton, {key: found[key] for key in first_keys.values()}, model.generation_config
        )

    def values(self, key: str, dtype: torch.dtype) -> Tensor:
        """A quantized weight in `dtype`, or else the tensor itself."""
        value = self.tensors[key]
        if not isinstance(value, Coded):
            return value
        return value.weight.dequantize(dtype).view(self.skeleton.get_parameter(key).shape)

    def write_companions(self, folder: Path) -> None:
        with quiet():
            self.source.tokenizer.save_pretrained(folder)
        self.generation.to_json_file(folder / "generation_config.json")


def _stack_codes(source: ModelSource, skeleton: Any, key: str) -> QuantizedWeight:
    """From the files, because transformers keeps no codes of experts."""
    assert source.schemes is not None
    matrices = stored_matrices(skeleton, key)
    tensors: dict[str, dict[str, Tensor]] = {name: {} for name in matrices}
    for path in source.folder().glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name, _, part in (stored.rpartition(".") for stored in file.keys()):  # noqa: SIM118
                if name in tensors:
                    tensors[name][part] = file.get_tensor(f"{name}.{part}")
    parts = [read_tensors(tensors[name], source.schemes.of(key)) for name in matrices]
    joined = QuantizedWeight(torch.cat([p.codes for p in parts]), torch.cat([p.scales for p in parts]))
    return joined.rows(torch.cat(list(matrices.values())).argsort())
