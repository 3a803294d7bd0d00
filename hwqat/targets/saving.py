"""Saving a live model as a folder, proving that it reads back as it was meant, and opening one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from hwqat.distributed import collectives, world
from hwqat.errors import RunError
from hwqat.grids.tensors import QuantizedWeight, row_slices
from hwqat.kernels.device import HOST
from hwqat.layers.fixed_codes import FixedCodesLinear
from hwqat.models.assignment import DEFAULT_TARGET, Assignment
from hwqat.models.spec import ModelSpec
from hwqat.models.weights import Weight, Weights
from hwqat.output.report import Layer
from hwqat.sources.source import ModelSource
from hwqat.targets.registry import find_target
from hwqat.targets.target import Store, differing_keys


@dataclass(frozen=True)
class Saved:
    source: ModelSource
    weights: Weights
    """The weights as they were read back."""
    layers: list[Layer]
    quantized_share: float

    @property
    def bytes(self) -> int:
        return sum(layer.bytes for layer in self.layers)


def store_of(spec: ModelSpec, assignment: Assignment | None, tokenizer: Any = None) -> Store:
    store = find_target(assignment.target if assignment else DEFAULT_TARGET)(spec, tokenizer)
    assert isinstance(store, Store)
    return store


def read_weights(source: ModelSource) -> Weights:
    """Load a model's weights. Every model that a run builds of it is assembled from this one load."""
    return store_of(source, source.assignment).read(source) if source.assignment else source.float_weights()


def save_model(model: Any, spec: ModelSpec, assignment: Assignment | None, tokenizer: Any, at: Path) -> Saved:
    """Merge the adapters, pack the quantized weights, and verify. Every rank calls it; the lead writes."""
    if isinstance(model, FSDPModule) or collectives.size() == 1:
        return _save(model, spec, assignment, tokenizer, at, collectives.gather)

    def alone() -> tuple[list[Layer], float]:
        saved = _save(model, spec, assignment, tokenizer, at, lambda own: [own])
        return saved.layers, saved.quantized_share

    found, source = collectives.on_lead(alone), ModelSource(str(at), spec.trust_remote_code)
    return Saved(source, read_weights(source), *found)


def _save(
    model: Any,
    spec: ModelSpec,
    assignment: Assignment | None,
    tokenizer: Any,
    at: Path,
    gather: Callable[[Any], list[Any]],
) -> Saved:
    store, structure = store_of(spec, assignment, tokenizer), spec.structure
    live, exact = Weights.of(model, spec, assignment), Weights.of(model, spec)
    dtypes = store.float_dtypes(assignment)
    kinds: dict[str, str] = {}
    errors: dict[str, float | None] = {}

    def final(key: str) -> Weight:
        weight = live.load(key).to(HOST)
        if isinstance(weight, Tensor):  # buffers such as routing biases stay in fp32 in any model
            is_parameter = key in structure.shapes and key not in structure.buffers
            weight = weight.to(dtypes[weight.ndim == 1]) if is_parameter else weight
            kinds[key] = str(weight.dtype).removeprefix("torch.")
        elif assignment and key not in errors:
            kinds[key], errors[key] = assignment.schemes[key].name, None
            if not isinstance(model.get_submodule(key.rpartition(".")[0]), FixedCodesLinear):  # has no floats
                floats = structure.layout(key).to_rows(exact.floats(key, torch.float32))
                errors[key] = _relative_error(weight, floats)
        return weight

    weights = replace(live, load=final)
    own = store.write(weights, at) if world.is_lead() else {key: 0 for key, _ in weights.items()}
    sizes, source = gather(own)[0], ModelSource(str(at), spec.trust_remote_code)
    if differing := differing_keys(weights, stored := read_weights(source)):
        raise RunError(f"The saved model does not load {differing[0]} back as it was saved.")

    layers, counts = [], {key: structure.shapes[key].numel() for key in structure.keys}
    for name, group in groupby(counts, lambda key: key.rpartition(".")[0] or key):
        keys = list(group)
        count, size = (sum(of[key] for key in keys) for of in (counts, sizes))
        error = next((errors[key] for key in reversed(keys) if key in errors), None)
        layers.append(Layer(name=name, scheme=kinds[keys[0]], parameters=count, bytes=size, error=error))
    return Saved(source, stored, layers, sum(counts[key] for key in errors) / sum(counts.values()))


def _relative_error(weight: QuantizedWeight, exact: Tensor) -> float:
    squares = torch.zeros(2)
    for rows in row_slices(weight.codes):
        before = exact[rows].to(HOST, torch.float32)
        error = weight.rows(rows).dequantize(torch.float32) - before
        squares += torch.stack([error.square().sum(), before.square().sum()])
    return float((squares[0] / squares[1].clamp(min=1e-30)).sqrt())
