"""A model's tensors, taken one at a time, and the float model that they make."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.distributed.dtensors import gathered, whole
from hwqat.grids.schemes import grid_of
from hwqat.grids.tensors import QuantizedWeight
from hwqat.kernels.device import HOST, host_memory
from hwqat.layers.lora import base_layer, merged_weight
from hwqat.layers.weight_quantizer import quantizer_of
from hwqat.memory.spill import NO_SPILL, Spill
from hwqat.models.assignment import Assignment
from hwqat.models.spec import ModelSpec

Weight = Tensor | QuantizedWeight
ZEROES_PADDING = {"youtu"}  # each load zeroes that row of the embedding, which a tied head trains


@dataclass(frozen=True)
class Weights:
    """What a target writes and reads. Each tensor is read, or quantized, only when it is asked for."""

    spec: ModelSpec
    assignment: Assignment | None
    generation_config: Any
    load: Callable[[str], Weight]
    """Loads a weight by the float model's key. A quantized stack has the rows of its `WeightLayout`."""
    as_run: Mapping[str, Tensor] = field(default_factory=dict)
    """Floats that the runtime computes with in place of what it read, such as experts that it expanded."""
    activation_scales: Mapping[str, Tensor] = field(default_factory=dict)
    """In fp32 on the host: the one stored for each weight's inputs, under the weight's key, and the
    (2, heads) of each rounded cache, under the name of its attention module."""

    @classmethod
    def of(cls, model: nn.Module, spec: ModelSpec, assignment: Assignment | None = None) -> "Weights":
        """Return a live model's weights. If it is sharded, all ranks must load the same keys."""

        def load(key: str) -> Weight:
            name, _, attribute = key.rpartition(".")
            module = model.get_submodule(name)
            layer = base_layer(module)
            if attribute in dict(layer.named_buffers(recurse=False)):  # no rank has to help with those
                return model.get_buffer(key)
            quantizer = quantizer_of(layer)
            with gathered(module, recurse=layer is not module or quantizer is not None):
                tensor: Tensor = merged_weight(module) if attribute == "weight" else getattr(layer, attribute)
                padding = getattr(layer, "padding_idx", None) if attribute == "weight" else None
                if padding is not None and spec.config.model_type in ZEROES_PADDING:
                    tensor = tensor.index_fill(0, torch.tensor(padding, device=tensor.device), 0)
                if not assignment or key not in assignment.schemes:
                    return tensor.detach()
                if quantizer:
                    return quantizer.quantized(tensor, attribute)
                rows = spec.structure.layout(key).to_rows(tensor)
                return grid_of(assignment.schemes[key]).encode_by_rows(rows)

        scales = _activation_scales(model, assignment) if assignment else {}
        return cls(spec, assignment, model.generation_config, load, activation_scales=scales)

    def items(self) -> Iterator[tuple[str, Weight]]:
        """Yield each key with its weight, in the model's order, and a tied weight only once."""
        return ((key, self.load(key)) for key in host_memory().each(self.spec.structure.keys))

    def floats(self, key: str, dtype: torch.dtype) -> Tensor:
        """Return a quantized weight's values in `dtype`, or else the tensor itself."""
        weight, structure = self.load(key), self.spec.structure
        if isinstance(weight, Tensor):
            return weight
        return structure.layout(key).from_rows(weight.dequantize(dtype)).contiguous()

    def assemble(
        self,
        dtype: torch.dtype,
        writable: bool = False,
        without: Collection[str] = (),
        spill: Spill = NO_SPILL,
        widen_blocks: bool = True,
    ) -> Any:
        """Build the float model. Unless `writable`, it shares memory with these weights wherever it can, and
        the rest goes to `spill`. Without `widen_blocks`, what the blocks would have in fp32 stays as stored.
        """
        model, structure = self.spec.without_weights(dtype), self.spec.structure
        in_fp32 = model._get_dtype_plan(dtype)  # the patterns of what this family never narrows
        made: dict[str, Tensor] = {}
        for key in dict.fromkeys([*structure.shapes, *self.as_run]):
            first, (name, _, attribute) = structure.ties.get(key, key), key.rpartition(".")
            if first in without:
                continue
            blank = getattr(model.get_submodule(name), attribute)
            if first not in made:
                wanted = torch.float32 if any(re.search(one, key) for one in in_fp32) else blank.dtype
                tensor = self.as_run.get(key)
                tensor = tensor if tensor is not None and tensor.dtype == wanted else self.floats(key, wanted)
                is_left = not widen_blocks and wanted == torch.float32 and structure.is_in_block(key)
                tensor, wanted = tensor.detach(), tensor.dtype if is_left else wanted
                is_spilled = spill.folder and tensor.dtype != wanted
                tensor = spill.copy(tensor, wanted) if is_spilled else tensor.to(wanted, copy=writable)
                made[key] = nn.Parameter(tensor, False) if isinstance(blank, nn.Parameter) else tensor
            setattr(model.get_submodule(name), attribute, made[first])
        model.generation_config = self.generation_config
        return model.eval()


def _activation_scales(model: nn.Module, assignment: Assignment) -> dict[str, Tensor]:
    """Return a live model's stored scales. Those that nothing has calibrated are 1."""
    found: dict[str, Tensor] = {}
    for key in assignment.with_input_scales:
        name, _, attribute = key.rpartition(".")
        quantizer = quantizer_of(base_layer(model.get_submodule(name)))
        scale = quantizer.stored_input_scale(attribute) if quantizer else None
        found[key] = torch.ones(1) if scale is None else scale
    if cache := assignment.kv_cache:
        for name in cache.layers:
            rounding = getattr(model.get_submodule(name), "cache_rounding", None)
            found[name] = rounding.scales if rounding else torch.ones(2, cache.heads)
    return {key: whole(x).detach().to(HOST, torch.float32, copy=True) for key, x in found.items()}
