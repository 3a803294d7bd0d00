"""The target `transformers`: a folder that it loads with compressed-tensors, and the limits of that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from hwqat.errors import UserError
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import grid_of
from hwqat.grids.tensors import QuantizedWeight
from hwqat.models.assignment import Assignment, Fp8Cache
from hwqat.models.weights import Weight, Weights
from hwqat.sources.files import stored_tensors
from hwqat.sources.source import ModelSource
from hwqat.targets.compressed_tensors import layout, split_experts
from hwqat.targets.compressed_tensors.conversions import needs_own_names, unloadable
from hwqat.targets.compressed_tensors.expansion import expansion_cause
from hwqat.targets.compressed_tensors.kv_cache import fp8_cache
from hwqat.targets.safetensors_files import WeightFiles
from hwqat.targets.target import ENTRY_BYTES, Store

FP4 = {"nvfp4", "mxfp4", "nvfp4-w4a4", "mxfp4-w4a4"}  # which compressed-tensors expands only to bf16
# transformers expands experts as it loads them, with no activations, zero points or scale for the layer.
FOR_EXPERTS = {
    "w4a8": "w4a16",
    **dict.fromkeys(("w8a8", "fp8", "fp8-block"), "w8a16"),
    **dict.fromkeys(("nvfp4", "nvfp4-w4a4", "mxfp4-w4a4"), "mxfp4"),
}


class CompressedTensors(Store):
    schemes = tuple(layout.LAYOUTS)
    rounds_cache = True

    def fp8_cache(self) -> Fp8Cache:
        return fp8_cache(self.spec)

    def scale_dtype(self, names: Collection[str]) -> torch.dtype:
        return torch.bfloat16 if FP4 & set(names) else self.spec.dtype

    def float_dtypes(self, assignment: Assignment | None) -> tuple[torch.dtype, torch.dtype]:
        """Return the dtypes of matrices and vectors. The model, scales too, loads in the second."""
        schemes, own = set(assignment.schemes.values() if assignment else ()), self.spec.dtype
        if any(scheme.name in FP4 for scheme in schemes):
            return torch.bfloat16, torch.bfloat16
        return own, own if {scheme.scale_dtype for scheme in schemes} <= {own} else torch.float32

    def holds_embeddings(self, layers: Collection[str]) -> bool:
        return not expansion_cause(self.spec, layers)

    def bits(self, assignment: Assignment, key: str) -> float:
        is_embedding = assignment.structure.role(key) == "embedding"
        unpacked = 8 - assignment.schemes[key].weight_bits if is_embedding else 0
        return super().bits(assignment, key) + unpacked

    def weight_bytes(self, assignment: Assignment, key: str) -> int:
        cache = assignment.kv_cache
        beside = (
            2 * (4 * cache.heads + len(key) + ENTRY_BYTES) if cache and self._cache_beside(cache, key) else 0
        )
        return self._own_bytes(assignment, key) + beside

    def _own_bytes(self, assignment: Assignment, key: str) -> int:
        scheme, shape = assignment.schemes.get(key), self.spec.structure.shapes[key]
        if scheme is None:
            return super().weight_bytes(assignment, key)
        scales, entry = shape.numel() // (scheme.group_size or shape[-1]), len(key) + ENTRY_BYTES
        scales //= grid_of(scheme).rows_together
        if key in self.spec.structure.ties:  # only codes are tied
            return scales * scheme.scale_dtype.itemsize + entry
        # Rows of codes and columns of zero points fill whole words, and scales may be widened for loading.
        padding = 4 * shape[:-1].numel() * bool(shape[-1] % 32)
        padding += 4 * scales // shape[-2] * (not scheme.symmetric)
        padding += (
            4 * (shape[-1] // grid_of(scheme).block_size) * bool(shape[-2] % grid_of(scheme).rows_together)
        )
        padding += 16 * (1 + 2 * shape[0] if len(shape) > 2 else 1)
        loaded = self.float_dtypes(assignment)[1].itemsize - scheme.scale_dtype.itemsize
        is_widened = key in self.spec.structure.experts or self._may_expand
        return super().weight_bytes(assignment, key) + padding + scales * loaded * bool(is_widened)

    def sharing(self, assignment: Assignment) -> list[list[str]]:
        linear = assignment.of_role("linear")
        as_one = [f"{name}.weight" for name in linear] if expansion_cause(self.spec, linear) else []
        return [list(assignment.of_role("experts")), as_one]

    def packs_experts(self, key: str) -> bool:
        return key not in self.spec.structure.transposed_experts and bool(self._matrices(key))

    def keeps_experts(self, names: Mapping[str, str]) -> bool:
        found = set(names.values())
        return len(found) <= 1 and found.isdisjoint(FOR_EXPERTS) and super().keeps_experts(names)

    def expert_scheme(self, key: str, name: str | None, is_asked_for: bool) -> str | None:
        word = key.split(".")[-2]
        if not self.packs_experts(key):
            if not is_asked_for:
                return None
            raise UserError(
                f"This family stores its mixture-of-experts weights ({key}) in a form that transformers "
                "cannot load packed. Leave them out of quant.layers, or use target=llama.cpp."
            )
        if name is None:
            raise UserError(
                f"quant.skip names {key}, but transformers cannot load float experts in a quantized model. "
                f"quant.layers={word}=w8a16 comes nearest."
            )
        if is_asked_for and name in FOR_EXPERTS:
            remedy = f"Use {FOR_EXPERTS[name]} for {key}{'' if name == 'w4a8' else ', or target=vllm'}."
            raise UserError(f"transformers cannot load experts in {name}. {remedy}")
        return FOR_EXPERTS.get(name, name)

    def check(self, assignment: Assignment | None) -> None:
        super().check(assignment)
        if assignment is None:
            return
        linear, schemes = assignment.of_role("linear"), set(assignment.schemes.values())
        self._check_experts(assignment)
        if kind := expansion_cause(self.spec, linear):
            if assignment.kv_cache:
                raise UserError(f"This model has {kind}, beside which quant.kv_cache cannot be saved.")
            if rounding := [one.name for one in linear.values() if grid_of(one).rounds_activations]:
                raise UserError(
                    f"This model has {kind}, for which the saved format cannot hold the quantized "
                    f"activations of {rounding[0]}. Use quant.scheme=w4a16."
                )
            if len(set(linear.values())) > 1 or assignment.of_role("embedding"):
                raise UserError(
                    f"This model has {kind}, with which the saved format holds one scheme only. "
                    "Do without quant.layers and quant.embedding."
                )
        if weight := unloadable(self.spec.outline, () if kind else linear):
            raise UserError(
                f"transformers cannot load this family quantized, because it converts {weight} as it loads. "
                "One of llama.cpp's schemes, such as quant.scheme=iq4_nl, gives a folder that hwqat runs."
            )
        fp4 = sorted(FP4 & {scheme.name for scheme in schemes})
        if fp4 and (finer := sorted(one.name for one in schemes if one.scale_dtype != torch.bfloat16)):
            raise UserError(f"{fp4[0]} layers load in bf16, which cannot hold the scales of {finer[0]}.")

    def _check_experts(self, assignment: Assignment) -> None:
        if len(names := sorted({scheme.name for scheme in assignment.of_role("experts").values()})) > 1:
            both = " and ".join(names)
            raise UserError(f"quant.layers gives the experts {both}; transformers loads all in one scheme.")

    def _expert_targets(self, assignment: Assignment, keys: list[str]) -> list[str]:
        """Return the patterns of the layers that those stacks, which have one scheme, are stored as."""
        return [layout.EXPERTS]

    def config_entries(self, assignment: Assignment | None) -> dict[str, Any]:
        entries: dict[str, Any] = {"dtype": str(self.float_dtypes(assignment)[1]).removeprefix("torch.")}
        if assignment is None:
            return entries
        heads = [key.removesuffix(".weight") for key, x in self.spec.extras.items() if x.ndim == 2]
        entries["quantization_config"] = self.quantization_config(assignment, heads)
        return entries | super().config_entries(assignment)

    def quantization_config(self, assignment: Assignment, heads: Sequence[str] = ()) -> dict[str, Any]:
        """Return that entry of `config.json`. `heads` are further layers in float, which the model lacks."""
        (main, _, _), *others = assignment.groups()
        # The main scheme comes last, or the loader warns that the other names matched nothing.
        groups = [
            layout.config_group(
                one, role, self._expert_targets(assignment, names) if role == "experts" else names
            )
            for one, role, names in (*others, (main, "linear", ["Linear"]))
        ]
        layouts = {group["format"] for group in groups}
        linear = [name for name, module in self.spec.outline.named_modules() if isinstance(module, nn.Linear)]
        floats = [name for name in linear if f"{name}.weight" not in assignment.schemes]
        floats += heads
        return {
            "quant_method": "compressed-tensors",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": floats + ([layout.EXPERTS] if self._split else []),
            **({"kv_cache_scheme": layout.KV_CACHE} if assignment.kv_cache else {}),
            # Without this flag, a Conv1D gets random weights.
            **({"dequantize": True} if expansion_cause(self.spec, assignment.of_role("linear")) else {}),
        }

    def write_weights(self, weights: Weights, folder: Path) -> dict[str, int]:
        renames = not (weights.assignment and self._needs_own_names(weights.assignment))
        with WeightFiles(self.spec.skeleton(), folder, renames) as files:
            return {
                key: files.add(self._stored(key, one, weights) | self._stored_scales(key, weights))
                for key, one in weights.items()
            }

    def read(self, source: ModelSource) -> Weights:
        """Read the weights through transformers, which knows each family's names in the files."""
        assert source.assignment is not None
        model, structure = source.load_with_transformers(), source.structure
        state, schemes = model.state_dict(), source.assignment.schemes
        expanded = [key for key in schemes if f"{key}_scale" not in state]
        buffers = [key for name in structure.embeddings for key in self._buffers(name) if key in state]
        as_run: dict[str, Tensor] = {key: state[key] for key in (*expanded, *buffers)}
        files = stored_tensors(source.folders[0]) if structure.experts else {}  # transformers expands those

        def load(key: str) -> Weight:
            if key in self._split:
                return split_experts.joined(key, structure.shapes[key][0], state)
            if key in schemes and key in structure.experts:
                return self._read_stack(files, key, schemes[key])
            if key in schemes and key not in as_run:
                return layout.read_tensors(state, key.removesuffix(".weight"), schemes[key])
            return cast(Tensor, state[key])

        scales = self._read_scales(source.assignment, state)
        return Weights(source, source.assignment, source.generation_config, load, as_run, scales)

    def _read_stack(self, files: Mapping[str, Tensor], key: str, scheme: Scheme) -> QuantizedWeight:
        matrices = self._matrices(key)
        parts = [layout.read_tensors(files, name, scheme) for name in matrices]
        return QuantizedWeight.join(parts).rows(torch.cat(list(matrices.values())).argsort())

    def _read_scales(self, assignment: Assignment, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the `activation_scales`. It is the reverse of `_stored_scales`."""
        found = {
            key: state[f"{self._layers(key)[0]}.{layout.INPUT_SCALE}"] for key in assignment.with_input_scales
        }
        for name in assignment.kv_cache.layers if assignment.kv_cache else ():
            found[name] = torch.stack([state[f"{name}.{part}"].flatten() for part in layout.CACHE_SCALES])
        return {key: x.detach().to(torch.float32, copy=True) for key, x in found.items()}

    def _stored_scales(self, key: str, weights: Weights) -> dict[str, Tensor]:
        """Return the scales of activations that are written with that weight."""
        assignment, scales, found = weights.assignment, weights.activation_scales, dict[str, Tensor]()
        if key in scales:
            found = {f"{layer}.{layout.INPUT_SCALE}": scales[key].clone() for layer in self._layers(key)}
        if assignment and assignment.kv_cache and (name := self._cache_beside(assignment.kv_cache, key)):
            pair = scales[name].to(self.float_dtypes(assignment)[1]).view(2, -1, 1, 1)
            found |= {f"{name}.{part}": x.clone() for part, x in zip(layout.CACHE_SCALES, pair, strict=True)}
        return found

    def _cache_beside(self, cache: Fp8Cache, key: str) -> str | None:
        """Return the attention module whose first weight has that key, if its cache is rounded."""
        for name in (one for one in cache.layers if key.startswith(f"{one}.")):
            first = next(one for one in self.spec.structure.keys if one.startswith(f"{name}."))
            return name if key == first else None
        return None

    def _layers(self, key: str) -> list[str]:
        """Return the layers that a quantized weight is stored as."""
        return (
            list(self._matrices(key)) if key in self.spec.structure.experts else [key.removesuffix(".weight")]
        )

    def _needs_own_names(self, assignment: Assignment) -> bool:
        floats = {*self.spec.structure.experts} - {*assignment.schemes, *self._split}
        return needs_own_names(self.spec.outline, assignment.of_role("linear"), bool(floats))

    @cached_property
    def _may_expand(self) -> bool:
        return bool(expansion_cause(self.spec, self.spec.structure.linear))

    @cached_property
    def _split(self) -> list[str]:
        return [key for key in self.spec.structure.experts if split_experts.is_split(self.spec.outline, key)]

    def _buffers(self, name: str) -> list[str]:
        """Return the keys of a layer's buffers, which compressed-tensors makes parameters of."""
        return [key for key, _ in self.spec.outline.get_submodule(name).named_buffers(name)]

    def _matrices(self, key: str) -> dict[str, Tensor]:
        """Return the layers that a checkpoint cuts a stack into, each with its rows of the flattened stack.

        Empty if the family stores its stacks whole or transposed, for then they cannot be loaded packed.
        """
        experts, rows, _ = self.spec.structure.shapes[key]
        numbers = torch.arange(experts * rows, device="cpu").view(experts, rows, 1)
        try:
            parts = revert_weight_conversion(self.spec.outline, {key: numbers})
        except ValueError:  # it is stored together with another
            return {}
        if not all(name.endswith(".weight") and part.shape[1:] == (1,) for name, part in parts.items()):
            return {}
        return {name.removesuffix(".weight"): part.flatten() for name, part in parts.items()}

    def _stored(self, key: str, weight: Weight, weights: Weights) -> dict[str, Tensor]:
        if isinstance(weight, Tensor):
            is_split = weights.assignment and key in self._split
            return split_experts.split(key, weight) if is_split else {key: weight}
        assert weights.assignment is not None
        name, structure, assignment = key.removesuffix(".weight"), self.spec.structure, weights.assignment
        scheme, role = assignment.schemes[key], structure.role(key)
        # What transformers expands as it loads, it expands in the dtype that the scales are stored in.
        if role == "experts" or expansion_cause(self.spec, assignment.of_role("linear")):
            weight = replace(weight, scales=weight.scales.to(self.float_dtypes(assignment)[1]))
        tensors: dict[str, Tensor] = {}
        for layer, rows in (self._matrices(key) if role == "experts" else {name: slice(None)}).items():
            parts = layout.layer_tensors(weight.rows(rows), scheme, role)
            tensors |= {f"{layer}.{part}": tensor for part, tensor in parts.items()}
        if role == "embedding":
            tensors |= {buffer: weights.floats(buffer, torch.float32) for buffer in self._buffers(name)}
            tied = [other for other, first in structure.ties.items() if first == key]
            tensors |= {f"{other}_scale": weight.scales.clone() for other in tied}  # only codes are tied
        return tensors
