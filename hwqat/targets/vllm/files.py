"""Where vLLM's folder differs from transformers' own: a packed head, and vLLM's names in the config."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from hwqat.layers.expert_inputs import LAST
from hwqat.models.assignment import DEFAULT_TARGET, Assignment
from hwqat.models.weights import Weight, Weights
from hwqat.sources.generation_settings import Sampling
from hwqat.sources.source import ModelSource
from hwqat.targets.compressed_tensors.layout import layer_tensors
from hwqat.targets.compressed_tensors.served import ServedExperts
from hwqat.targets.compressed_tensors.store import CompressedTensors
from hwqat.targets.vllm.names import fused_name, stored_names
from hwqat.targets.vllm.selector import CACHE, EXPERTS, Layer


class VllmFiles(ServedExperts):
    """The writer of vLLM's folder, for an assignment that leaves the embedding in float."""

    def quantization_config(self, assignment: Assignment, heads: Sequence[str] = ()) -> dict[str, Any]:
        stated = super().quantization_config(assignment, heads)
        groups = stated["config_groups"].values()
        for group in groups:
            group["targets"] = self._with_its_names(group["targets"])
            group["format"] = group["format"].replace("naive", "pack")
        if len(formats := {group["format"] for group in groups}) == 1:
            stated["format"] = formats.pop()
        # transformers' routers are mostly not linear layers, and vLLM's are.
        stated["ignore"] = self._with_its_names([*stated["ignore"], *self.spec.structure.routers])
        # vLLM has towers of its own making, whose layers it names and fuses in other ways.
        towers = (tower.rpartition(".")[2] for tower in self.spec.structure.towers)
        stated["ignore"] += [rf"re:(.*\.)?{tower}(\..*)?$" for tower in towers]
        return stated

    def read(self, source: ModelSource) -> Weights:
        """Read the folder through transformers, unless that cannot load its experts."""
        is_usual = source.assignment and source.assignment.target == DEFAULT_TARGET
        return CompressedTensors(self.spec).read(source) if is_usual else super().read(source)

    def generation_config(self, weights: Weights) -> Any:
        """Spell out what transformers takes for granted: vLLM ignores do_sample, and has no default top_k."""
        settings = copy.deepcopy(super().generation_config(weights))
        sampling = Sampling.of(settings)
        settings.temperature = sampling.temperature
        settings.top_k = sampling.top_k if sampling.temperature else settings.top_k
        return settings

    def layers(self, assignment: Assignment) -> list[Layer]:
        """Return every layer that vLLM asks its selector about."""
        structure, schemes = self.spec.structure, assignment.schemes
        kinds = {structure.head: "ParallelLMHead", structure.embedding: "VocabParallelEmbedding"}
        joined: dict[str, list[str]] = {}
        for own, name in self._names.items():
            joined.setdefault(name, []).append(own)
        layers = []
        for own, name in self._names.items():
            scheme = schemes.get(f"{own}.weight")
            shapes = [structure.shapes[f"{one}.weight"] for one in joined[name] if scheme]
            sizes = (tuple(shape[0] for shape in shapes), shapes[0][1]) if shapes else ((), 0)
            layers.append(Layer(name, kinds.get(own, "LinearBase"), scheme, *sizes))
        for key in structure.experts:
            names = self._matrices(key) or [f"{key.rpartition('.')[0]}.0.down_proj"]
            last = structure.layout(f"{key.rpartition('.')[0]}.{LAST}" if key in schemes else key)
            sizes = (last.shape[0], last.features[1]), last.features[0]
            layers += [
                Layer(name, EXPERTS, schemes.get(key), *sizes) for name in names if ".experts.0." in name
            ]
        if cache := assignment.kv_cache:
            layers += [Layer(name, CACHE, None, (), cache.head_size) for name in cache.layers]
        return list(dict.fromkeys(layers))

    @cached_property
    def _in_files(self) -> dict[str, str]:
        structure = self.spec.structure
        layers = [*structure.linear, *structure.own_code, *structure.routers, *structure.embeddings]
        return stored_names(self.spec.outline, dict.fromkeys(layers))

    @cached_property
    def _names(self) -> dict[str, str]:
        stored = set(self._in_files.values())
        return {own: fused_name(name, stored) for own, name in self._in_files.items()}

    def _with_its_names(self, layers: list[str]) -> list[str]:
        """Add vLLM's names, fused ones too: some releases match those to `Linear` before their parts."""
        others = (names[one] for names in (self._in_files, self._names) for one in layers if one in names)
        return list(dict.fromkeys([*layers, *others]))

    def _stored(self, key: str, weight: Weight, weights: Weights) -> dict[str, Tensor]:
        if isinstance(weight, Tensor) or self.spec.structure.role(key) != "embedding":
            return super()._stored(key, weight, weights)
        assert weights.assignment is not None
        parts = layer_tensors(weight, weights.assignment.schemes[key])
        return {f"{key.removesuffix('.weight')}.{part}": tensor for part, tensor in parts.items()}
