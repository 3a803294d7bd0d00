"""A model to run and not to train, whose quantized layers stay packed."""

from typing import Any

import torch
from torch import nn

from hwqat.kernels.device import HOST, DeviceContext
from hwqat.layers.fused import use_kernels
from hwqat.layers.packed import PackedEmbedding, PackedHead, PackedLinear
from hwqat.layers.visiting import place_for_visits, spill_module
from hwqat.memory.spill import NO_SPILL
from hwqat.models.prediction import LanguageModel
from hwqat.models.weights import Weights
from hwqat.sources.source import ModelSource


def frozen_dtype(source: ModelSource, context: DeviceContext) -> torch.dtype:
    """For weights that are not trained: the compute dtype if that loses nothing."""
    return context.dtype if source.dtype == context.dtype else torch.float32


def visiting_float_model(source: ModelSource, weights: Weights, context: DeviceContext) -> LanguageModel:
    """Only the block that is computing is on the device. The others stay mapped from their files."""
    dtype = frozen_dtype(source, context)
    if source.adapter:
        model = source.float_model(weights, dtype)
    else:
        spill = context.spill if context.device == HOST else NO_SPILL
        model = weights.assemble(dtype, spill=spill, widen_blocks=False)
    use_kernels(model, context)
    place_for_visits(model, source.structure.blocks, context.device, widen=dtype == torch.float32)
    return LanguageModel(model.requires_grad_(False), source, context)


def inference_model(
    source: ModelSource, weights: Weights, context: DeviceContext, shardable: bool = False
) -> LanguageModel:
    """On the device, or if `shardable` still on the host. Under an adapter the layers are expanded."""
    dtype, device = frozen_dtype(source, context), HOST if shardable else context.device
    spill = context.spill if device == HOST else NO_SPILL
    structure, assignment = source.structure, None if source.adapter else weights.assignment
    packed = assignment.of_role("linear") if assignment else {}
    # An embedding of another class has code of its own, such as a scale.
    if assignment and structure.embeddings[structure.embedding] is nn.Embedding and not shardable:
        packed |= assignment.of_role("embedding")
    keys = {f"{name}.weight": name for name in packed if f"{name}.weight" not in weights.as_run}
    model = weights.assemble(dtype, without=keys, spill=spill) if keys else source.float_model(weights, dtype)
    embeddings: dict[str, Any] = {}
    for key, name in keys.items():
        context.backend.release_memory()
        weight: Any = embeddings.get(structure.ties.get(key, key)) or weights.load(key).to(device)
        if name in structure.embeddings:
            weight = embeddings[key] = weight if structure.ties.get(key) in embeddings else weight.map(spill)
            model.config.tie_word_embeddings = False  # or tie_weights, which lm-eval calls, would look for it
        if name == structure.embedding:
            model.set_submodule(name, PackedEmbedding(weight, dtype))
            continue
        kind, shape = PackedHead if name == structure.head else PackedLinear, weight.codes.shape
        kernels = context.kernels.for_layer(packed[name], shape, "inference", structure.groups_outputs(name))
        layer = kind(weight, model.get_submodule(name).bias, kernels, shardable)
        spill_module(layer, spill)
        model.set_submodule(name, layer)
    for block in structure.blocks_of(model) if spill.folder else ():  # expanded weights leave gaps
        block.register_forward_hook(lambda *_: context.backend.release_memory())
    use_kernels(model, context)
    return LanguageModel(model.to(device).requires_grad_(False), source, context)
