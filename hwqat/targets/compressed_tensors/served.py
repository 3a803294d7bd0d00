"""A compressed-tensors folder whose experts are within vLLM's limits, and beyond those of transformers.

transformers expands experts as it loads them, without their activations, their second scale or their blocks.
So hwqat reads such a folder from its files.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from hwqat.errors import UserError
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import GRIDS
from hwqat.grids.tensors import QuantizedWeight
from hwqat.layers.expert_inputs import can_round_inputs
from hwqat.models.assignment import Assignment
from hwqat.models.weights import Weight, Weights
from hwqat.sources.accounting import check_none_missing
from hwqat.sources.files import stored_tensors
from hwqat.sources.source import ModelSource
from hwqat.targets.compressed_tensors import layout, split_experts
from hwqat.targets.compressed_tensors.store import CompressedTensors
from hwqat.targets.registry import SERVED

# The families whose files hold whole stacks, with the layers of one expert that vLLM loads in their place.
CUT: dict[str, Mapping[str, tuple[str, ...]]] = {
    "qwen3_vl_moe": split_experts.PARTS,
    "gpt_oss": {"gate_up_proj": ("w13",), "down_proj": ("w2",)},
}
WITH_BIASES = "w4a16", "w8a16"  # the schemes in which vLLM's gpt_oss loads packed experts and their biases
GPT_OSS_PART = re.compile(r"(experts\.\d+\.w(?:13|2))[._](weight_\w+)$")
# Only transformers reads this entry. It names the file to load, so it stops there and prints these words.
REFUSAL = {
    "transformers_weights": "transformers cannot load these experts. Open this folder in vLLM or hwqat"
}


class ServedExperts(CompressedTensors):
    def sharing(self, assignment: Assignment) -> list[list[str]]:
        """Return what transformers' own folder ties, but that each block's experts have their own scheme."""
        stacks: dict[str, list[str]] = {}
        for key in assignment.of_role("experts"):
            stacks.setdefault(key.rpartition(".")[0], []).append(key)
        return [*stacks.values(), *super().sharing(assignment)[1:]]

    def packs_experts(self, key: str) -> bool:
        return self.spec.config.model_type in CUT or super().packs_experts(key)

    def expert_scheme(self, key: str, name: str | None, is_asked_for: bool) -> str | None:
        word, mixture = key.split(".")[-2], self.spec.outline.get_submodule(key.rpartition(".")[0])
        if not self.packs_experts(key):
            raise UserError(
                f"This family stores its experts ({key}) in a form that a compressed-tensors "
                "folder cannot hold packed. Use target=llama.cpp or target=mlx."
            )
        if name is None:
            raise UserError(
                f"hwqat writes no float experts ({key}) into a quantized folder for vLLM. Make the model "
                f"with target=vllm, where quant.layers={word}=w8a16 comes nearest to float."
            )
        if getattr(mixture, "has_bias", False) and name not in WITH_BIASES:
            raise UserError(
                f"vLLM loads experts that have biases only in {' or '.join(WITH_BIASES)}, and not in {name}. "
                f"Add quant.layers={word}=w4a16."
            )
        if GRIDS[name].rounds_activations and not can_round_inputs(mixture):
            raise UserError(
                f"hwqat cannot round the activations inside this family's experts ({key}), as {name} does. "
                f"Add quant.layers={word}=w4a16, or w8a16."
            )
        return name

    def config_entries(self, assignment: Assignment | None) -> dict[str, Any]:
        return super().config_entries(assignment) | (
            REFUSAL if assignment and assignment.target == SERVED else {}
        )

    def read(self, source: ModelSource) -> Weights:
        assignment, structure = source.assignment, source.structure
        assert assignment is not None
        files = self._under_own_names(stored_tensors(source.folders[0]), assignment)
        present = {re.sub(r"weight_packed$", "weight", name) for name in files}
        wanted = (f"{layer}.weight" for key in structure.experts for layer in self._layers(key))
        keys = [*wanted, *(key for key in structure.keys if key not in structure.experts)]
        check_none_missing(source.name, [key for key in keys if key not in present])

        def load(key: str) -> Weight:
            key = structure.ties.get(key, key)
            if key not in assignment.schemes:
                return files[key]
            if key in structure.experts:
                return self._read_stack(files, key, assignment.schemes[key])
            return layout.read_tensors(files, key.removesuffix(".weight"), assignment.schemes[key])

        scales = self._read_scales(assignment, files)
        return Weights(source, assignment, source.generation_config, load, activation_scales=scales)

    def _under_own_names(self, files: dict[str, Tensor], assignment: Assignment) -> dict[str, Tensor]:
        """Return the files' tensors under their modules' names. The experts keep those of `_matrices`."""
        files = {GPT_OSS_PART.sub(r"\1.\2", name): x for name, x in files.items()}
        if self._needs_own_names(assignment):
            return files
        structure = self.spec.structure
        cached = assignment.kv_cache.layers if assignment.kv_cache else ()
        keys = [key for key in structure.shapes if key not in structure.experts]
        keys += [f"{name}.{layout.CACHE_SCALES[0]}" for name in cached]
        marks = {key: torch.tensor(number) for number, key in enumerate(keys)}
        own = {
            name: keys[int(mark)] for name, mark in revert_weight_conversion(self.spec.outline, marks).items()
        }
        modules = {name.rpartition(".")[0]: key.rpartition(".")[0] for name, key in own.items()}

        def renamed(name: str) -> str:
            module, _, part = name.rpartition(".")
            return own.get(name) or f"{modules.get(module, module)}.{part}"

        return {renamed(name): x for name, x in files.items()}

    def _read_stack(self, files: Mapping[str, Tensor], key: str, scheme: Scheme) -> QuantizedWeight:
        width, matrices = self.spec.structure.width(key), self._matrices(key)
        shapes = {f"{name}.weight_shape": torch.tensor([len(rows), width]) for name, rows in matrices.items()}
        return super()._read_stack({**shapes, **files}, key, scheme)  # gpt_oss's files have none

    def _check_experts(self, assignment: Assignment) -> None:
        for keys in self.sharing(assignment)[:-1]:
            if len(names := sorted({assignment.schemes[key].name for key in keys})) > 1:
                raise UserError(
                    f"{' and '.join(keys)} are {' and '.join(names)}, but vLLM runs them as one layer. "
                    "Name them together in quant.layers."
                )

    def _expert_targets(self, assignment: Assignment, keys: list[str]) -> list[str]:
        if len(keys) == len(assignment.of_role("experts")):
            return [layout.EXPERTS]
        blocks = dict.fromkeys(re.findall(r"\.(\d+)\.", key)[0] for key in keys)
        return [rf"re:.*\.({'|'.join(blocks)})\.[\w.]*experts\.\d+\.\w+$"]

    def _matrices(self, key: str) -> dict[str, Tensor]:
        if not (parts := CUT.get(self.spec.config.model_type)):
            return super()._matrices(key)
        (owner, _, attribute), structure = key.rpartition("."), self.spec.structure
        experts = range(structure.shapes[key][0])
        names = [f"{owner}.{number}.{part}" for number in experts for part in parts[attribute]]
        rows = torch.arange(structure.layout(key).rows_shape[0], device="cpu").chunk(len(names))
        return dict(zip(names, rows, strict=True))

    def _stored(self, key: str, weight: Weight, weights: Weights) -> dict[str, Tensor]:
        tensors = super()._stored(key, weight, weights)
        if self.spec.config.model_type != "gpt_oss" or key not in self.spec.structure.experts:
            return tensors
        # Its loader knows names such as w13_weight_packed, and would take a shape for a weight.
        return {
            GPT_OSS_PART.sub(r"\1_\2", name): x for name, x in tensors.items() if not name.endswith("_shape")
        }
