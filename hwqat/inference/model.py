"""A model to run and not to train, whose quantized layers stay packed."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from hwqat.grids.schemes import grid_of
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.layers.cache_rounding import CacheRounding
from hwqat.layers.expert_inputs import FrozenInputs, round_expert_inputs
from hwqat.layers.fused import use_kernels
from hwqat.layers.packed import PackedEmbedding, PackedHead, PackedLinear
from hwqat.layers.streaming import spill_module, stream_blocks
from hwqat.models.assignment import Assignment
from hwqat.models.prediction import LanguageModel
from hwqat.models.weights import Weights
from hwqat.sources.source import ModelSource


def frozen_dtype(source: ModelSource, context: DeviceContext) -> torch.dtype:
    """Return the dtype for weights that are not trained: the compute dtype, if that loses nothing."""
    return context.dtype if source.dtype == context.dtype else torch.float32


def streaming_float_model(source: ModelSource, weights: Weights, context: DeviceContext) -> LanguageModel:
    """Return a float model whose blocks stay mapped from their files, but for the one that is computing."""
    dtype = frozen_dtype(source, context)
    if source.adapter:
        model = source.float_model(weights, dtype)
    else:
        model = weights.assemble(dtype, spill=context.memory.spill_for(context.device), widen_blocks=False)
    use_kernels(model, context)
    stream_blocks(model, source.structure.blocks, context.device, widen=dtype == torch.float32)
    return LanguageModel(model.requires_grad_(False), source, context)


def inference_model(
    source: ModelSource, weights: Weights, context: DeviceContext, shardable: bool = False
) -> LanguageModel:
    """Return the model on the device, or if `shardable` on the host. An adapter makes its layers floats."""
    dtype, device = frozen_dtype(source, context), HOST if shardable else context.device
    spill = context.memory.spill_for(device)
    structure, assignment = source.structure, None if source.adapter else weights.assignment
    packed = assignment.of_role("linear") if assignment else {}
    # An embedding of another class has code of its own, such as a scale.
    if assignment and structure.embeddings[structure.embedding] is nn.Embedding and not shardable:
        packed |= assignment.of_role("embedding")
    keys = {f"{name}.weight": name for name in packed if f"{name}.weight" not in weights.as_run}
    model = weights.assemble(dtype, without=keys, spill=spill) if keys else source.float_model(weights, dtype)
    embeddings: dict[str, Any] = {}
    for key, name in context.memory.each(keys.items()):
        weight: Any = embeddings.get(structure.ties.get(key, key)) or weights.load(key).to(device)
        if name in structure.embeddings:
            weight = embeddings[key] = weight if structure.ties.get(key) in embeddings else weight.map(spill)
            model.config.tie_word_embeddings = False  # or tie_weights, which lm-eval calls, would look for it
        if name == structure.embedding:
            model.set_submodule(name, PackedEmbedding(weight, dtype))
            continue
        kind = PackedHead if name == structure.head else PackedLinear
        activations = assignment.activations.get(packed[name]) if assignment else None
        kernels = context.kernels.for_layer(packed[name], structure.layout(key), "inference", activations)
        layer = kind(weight, model.get_submodule(name).bias, kernels, shardable)
        spill_module(layer, spill)
        layer.input_scale = weights.activation_scales.get(key)
        model.set_submodule(name, layer)
    if assignment:
        _round_other_activations(model, assignment, weights, context)
    for block in structure.blocks_of(model) if spill.folder else ():  # expanded weights leave gaps
        block.register_forward_hook(lambda *_: context.memory.release())
    use_kernels(model, context)
    return LanguageModel(model.to(device).requires_grad_(False), source, context)


def _round_other_activations(
    model: nn.Module, assignment: Assignment, weights: Weights, context: DeviceContext
) -> None:
    """Make the model round the inputs of its experts, and its keys and values, as the assignment says."""
    stacks, scales = defaultdict[str, dict[str, Any]](dict), weights.activation_scales
    for key, scheme in assignment.of_role("experts").items():
        if grid_of(scheme).rounds_activations:
            name, _, attribute = key.rpartition(".")
            layout = assignment.structure.layout(key)
            stacks[name][attribute] = context.kernels.for_layer(scheme, layout, "inference")
    for name, by_weight in stacks.items():
        own = {one: scales[f"{name}.{one}"] for one in by_weight if f"{name}.{one}" in scales}
        round_expert_inputs(model.get_submodule(name), FrozenInputs(by_weight, own))
    if cache := assignment.kv_cache:
        for name in cache.layers:
            CacheRounding(model.get_submodule(name), scales[name].clone(), cache.head_size, context.kernels)
