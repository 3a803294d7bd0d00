"""A folder for mlx-lm, on MLX's affine grid. It is also a run's `model/` for the mlx schemes."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from hwqat.config.schema import Quantization
from hwqat.errors import UserError
from hwqat.grids.offsets import MlxGrid
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import GRIDS, grid_of, make_scheme
from hwqat.grids.tensors import QuantizedWeight
from hwqat.models.assignment import Assignment
from hwqat.models.weights import Weight, Weights
from hwqat.sources.accounting import check_none_missing
from hwqat.sources.files import stored_tensors
from hwqat.sources.source import ModelSource
from hwqat.targets import own_process
from hwqat.targets.converting import narrowed
from hwqat.targets.float_folder import FloatFolder
from hwqat.targets.mlx import memory, runtime
from hwqat.targets.mlx.architecture import Architecture
from hwqat.targets.mlx.packing import pack, unpack
from hwqat.targets.probe import FAR_TOKENS, Predicted, Probe
from hwqat.targets.safetensors_files import WeightFiles
from hwqat.targets.serving import ServingBytes
from hwqat.targets.target import Store, differing_keys

PARTS = "weight", "scales", "biases"
LINUX_PRODUCTS = 1.5e10  # about 20 seconds


class MlxFolder(Store):
    probe_tokens = FAR_TOKENS
    schemes = tuple(name for name, grid in GRIDS.items() if isinstance(grid, MlxGrid))

    @property
    def probe_length(self) -> int:
        """On Linux, MLX multiplies by the reference BLAS, so all but a tiny model gets a short text."""
        affordable = max(Store.probe_tokens, int(LINUX_PRODUCTS / self.spec.structure.parameters))
        return super().probe_length if sys.platform == "darwin" else min(super().probe_length, affordable)

    def held_as(self, scheme: Scheme) -> Scheme:
        """Return MLX's scheme for evenly spaced codes. Scales repeat where a group is wider than MLX's."""
        widths = [scheme.group_size] if scheme.group_size else self._widths
        sizes = [size for size in MlxGrid.group_sizes if not any(width % size for width in widths)]
        if not (grid_of(scheme).is_evenly_spaced and sizes):
            return scheme
        return make_scheme(f"mlx{scheme.weight_bits}", max(sizes), scheme.scale_dtype)

    def trains(self, scheme: Scheme) -> bool:
        """Rule out fp16 scales, with which MLX computes in fp32, and zero points, which it rounds."""
        grid = grid_of(scheme)
        return super().trains(scheme) and grid.scale_dtype is None and not grid.has_zero_points

    def check(self, assignment: Assignment | None) -> None:
        self.notes = self._architecture.notes() + self.generation_notes("mlx-lm")
        super().check(assignment)
        dtypes = {scheme.scale_dtype for scheme in assignment.schemes.values()} if assignment else set()
        if dtypes - {self.spec.dtype}:
            self.notes.append("Its scales have another dtype than its floats, so mlx-lm computes in fp32.")

    def serving_bytes(self, config: Quantization, context: int) -> ServingBytes:
        return memory.serving_bytes(self.spec, context)

    def refusal(self, scheme: Scheme, layer: str) -> str:
        where = f" in {layer} and its like" if layer else ""
        return (
            f"MLX holds evenly spaced codes in groups of 32, 64 or 128, so it cannot hold {scheme}{where}, "
            "and rounding again would undo the training. Make the model with target=mlx."
        )

    def config_entries(self, assignment: Assignment | None) -> dict[str, Any]:
        entries = self._architecture.entries()
        if assignment is None:
            return entries
        (main, _, _), *_ = assignment.groups()
        others = {
            layer: _description(assignment.schemes[key])
            for key in self.spec.structure.keys
            if assignment.schemes.get(key, main) != main
            for layer in self._architecture.layers(key)
        }
        own = assignment if assignment.target == "mlx" else replace(assignment, target="mlx", asked=None)
        return entries | {"quantization": _description(main) | others} | super().config_entries(own)

    def write_weights(self, weights: Weights, folder: Path) -> dict[str, int]:
        """Write the weights. A float model keeps transformers' names where mlx-lm reads those too."""
        is_plain = not weights.assignment and self._architecture.reads_floats
        sizes = {}
        with WeightFiles(self.spec.skeleton() if is_plain else None, folder) as files:
            for key, one in weights.items():
                tensors = {key: cast(Tensor, one)} if is_plain else self._stored(key, one, weights.assignment)
                sizes[key] = files.add(tensors)
        return sizes

    def read(self, source: ModelSource) -> Weights:
        assert source.assignment is not None
        load = self._loader(source.name, source.folders[0], source.assignment.schemes)
        return Weights(source, source.assignment, source.generation_config, load)

    def _loader(self, name: str, folder: Path, schemes: Mapping[str, Scheme]) -> Callable[[str], Weight]:
        stored, structure = stored_tensors(folder), self.spec.structure
        names = {key: self._names(key, key in schemes) for key in structure.keys}
        wanted = {one for parts in names.values() for part in parts for one in part}
        check_none_missing(name, wanted - stored.keys())

        def load(key: str) -> Weight:
            key = structure.ties.get(key, key)
            parts = [self._architecture.join([stored[one] for one in part]) for part in names[key]]
            if key not in schemes:
                return parts[0].mT if key in structure.transposed_experts else parts[0]
            words, scales, offsets = (part.flatten(0, -2) for part in parts)
            codes = unpack(words, schemes[key].weight_bits)
            if codes.shape[1] != structure.width(key):
                raise UserError(f"{name} does not hold {key} in {schemes[key]}, as its config says.")
            return QuantizedWeight(codes, scales, offsets=offsets)

        return load

    def differences(self, weights: Weights, path: Path) -> list[str]:
        if weights.assignment:
            return super().differences(weights, path)
        if self._architecture.reads_floats:
            return FloatFolder(self.spec).differences(weights, path)
        return differing_keys(weights, replace(weights, load=self._loader(str(path), path, {})))

    def missing_runtime(self) -> str | None:
        if not own_process.not_installed(["mlx", "mlx-lm"]):
            return None
        return "mlx-lm is not installed. After pip install 'hwqat[mlx]', try mlx_lm.generate --model FOLDER."

    def run(self, path: Path, probe: Probe) -> Predicted:
        given = probe.ids.tolist(), probe.places, probe.prompt, self.spec.trust_remote_code
        logits, ids, stops = own_process.call(runtime.predict, path, *given)
        is_alike = ids == probe.prompt_ids or not probe.messages
        return Predicted(
            f"mlx-lm {version('mlx-lm')}",
            torch.from_numpy(logits).log_softmax(-1),
            [one for one in probe.stops if one not in stops],
            [] if is_alike else ["mlx-lm splits a chat prompt into other tokens than tokenizer.json does."],
        )

    @cached_property
    def _architecture(self) -> Architecture:
        return Architecture(self.spec.config)

    @cached_property
    def _widths(self) -> list[int]:
        structure = self.spec.structure
        layers = [*structure.linear, *structure.embeddings]
        keys = [f"{name}.weight" for name in layers if not structure.is_in_tower(name)]
        return [structure.width(key) for key in (*keys, *structure.experts)]

    def _names(self, key: str, is_quantized: bool) -> list[list[str]]:
        """Return, for each part of a weight, the names of the tensors that hold it."""
        own, layers = self._architecture.attribute(key), self._architecture.layers(key)
        return [[f"{layer}.{part}" for layer in layers] for part in (PARTS if is_quantized else [own])]

    def _stored(self, key: str, weight: Weight, assignment: Assignment | None) -> dict[str, Tensor]:
        structure = self.spec.structure
        if isinstance(weight, Tensor):
            weight = weight.mT if key in structure.transposed_experts else weight
            parts = [narrowed(weight) if assignment and assignment.target != "mlx" else weight]
        else:
            assert assignment is not None
            assert weight.offsets is not None
            words, stack = pack(weight.codes, assignment.schemes[key].weight_bits), structure.shapes[key][:-2]
            parts = [part.view(*stack, -1, part.shape[1]) for part in (words, weight.scales, weight.offsets)]
        tensors: dict[str, Tensor] = {}
        for names, part in zip(self._names(key, len(parts) > 1), parts, strict=True):
            tensors |= zip(names, self._architecture.split(key, part), strict=True)
        return tensors


def _description(scheme: Scheme) -> dict[str, Any]:
    return {"group_size": scheme.group_size, "bits": scheme.weight_bits, "mode": "affine"}
