"""A plain Hugging Face folder, with any quantized weights expanded."""

from dataclasses import replace
from pathlib import Path

import torch

from hwqat.grids.scheme import Scheme
from hwqat.models.assignment import Assignment
from hwqat.models.weights import Weights
from hwqat.targets.safetensors_files import WeightFiles
from hwqat.targets.target import Target


class FloatFolder(Target):
    def holds(self, scheme: Scheme) -> bool:
        return True

    def size(self, assignment: Assignment | None) -> int:
        return self.spec.structure.parameters * (4 if assignment else self.spec.dtype.itemsize)

    def write(self, weights: Weights, path: Path) -> None:
        dtype = _dtype(weights)
        with WeightFiles(self.spec.skeleton().to(dtype), path) as files:
            for key in self.spec.structure.keys:
                files.add({key: weights.floats(key, dtype)})
        self.write_companions(weights, path)

    def held_as(self, scheme: Scheme) -> Scheme:
        return replace(scheme, activations=None, input_groups=None)

    def differences(self, weights: Weights, path: Path) -> list[str]:
        state, dtype = self.reopen(path).load_with_transformers().state_dict(), _dtype(weights)
        return [key for key in self.spec.structure.keys if not state[key].equal(weights.floats(key, dtype))]


def _dtype(weights: Weights) -> torch.dtype:
    """Return the dtype to write. A code times its scale needs more bits than a 16-bit float has."""
    return torch.float32 if weights.assignment else weights.spec.dtype
