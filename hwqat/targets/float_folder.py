"""A plain Hugging Face folder, with any quantized weights expanded."""

from pathlib import Path

import torch

from hwqat.models.source import ModelSource
from hwqat.models.weights import Contents
from hwqat.targets.safetensors_files import WeightFiles


class FloatFolder:
    def __init__(self, source: ModelSource) -> None:
        # A code times its scale needs more bits than a 16-bit float has.
        self._dtype = torch.float32 if source.schemes else source.dtype
        self.notes: list[str] = []
        if source.schemes and any(scheme.activations for scheme in source.schemes.all()):
            self.notes.append("The weights are exact, but a float model does not round its activations.")

    def write(self, contents: Contents, path: Path) -> None:
        path.mkdir()
        files = WeightFiles(contents.source.skeleton().to(self._dtype), path)
        for key in contents.tensors:
            files.add({key: contents.values(key, self._dtype).contiguous()})
        files.close()
        contents.write_companions(path)

    def differences(self, contents: Contents, path: Path) -> list[str]:
        state = contents.source.load_folder(path).state_dict()
        return [
            key for key in contents.tensors if not torch.equal(state[key], contents.values(key, self._dtype))
        ]
