"""A run's `model/` for llama.cpp's grids: their very blocks, under the model's own names, for any family."""

from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from hwqat.grids.schemes import grid_of
from hwqat.memory.spill import Spill
from hwqat.models.weights import Weight, Weights
from hwqat.sources.files import GGML_FILE, read_tensors
from hwqat.sources.source import ModelSource
from hwqat.targets.gguf.blocks import BLOCK_SCHEMES, from_blocks, to_blocks
from hwqat.targets.gguf.mixes import tensor_type
from hwqat.targets.target import Store


class GgmlStore(Store):
    schemes = BLOCK_SCHEMES
    groups_inputs = True

    def scheme_for(self, key: str, asked: str, usual: str) -> str | None:
        return usual if asked in ("q4_0", "q8_0") else tensor_type(self.spec, key, asked)

    def write_weights(self, weights: Weights, folder: Path) -> dict[str, int]:
        assert weights.assignment is not None
        schemes = weights.assignment.schemes
        spill, stored = Spill(folder), {}
        for key, weight in weights.items():
            tensor = weight if isinstance(weight, Tensor) else to_blocks(weight, grid_of(schemes[key]))
            stored[key] = spill(tensor.contiguous())
        save_file(stored, folder / GGML_FILE)
        return {key: tensor.nbytes for key, tensor in stored.items()}

    def read(self, source: ModelSource) -> Weights:
        assert source.assignment is not None
        folder, schemes = source.folders[0], source.assignment.schemes
        stored = read_tensors(folder / GGML_FILE)

        def load(key: str) -> Weight:
            tensor = stored[source.structure.ties.get(key, key)]
            return from_blocks(tensor, grid_of(schemes[key])) if key in schemes else tensor

        return Weights(source, source.assignment, source.generation_config, load)
