"""A model to run and not to train, whose quantized layers stay packed."""

from typing import Any

import torch
from torch import nn

from hwqat.kernels.device import HOST, DeviceContext
from hwqat.layers.fused import use_kernels
from hwqat.layers.packed import PackedEmbedding, PackedHead, PackedLinear
from hwqat.layers.streaming import spill_module, stream_blocks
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
        model.set_submodule(name, layer)
    for block in structure.blocks_of(model) if spill.folder else ():  # expanded weights leave gaps
        block.register_forward_hook(lambda *_: context.memory.release())
    use_kernels(model, context)
    return LanguageModel(model.to(device).requires_grad_(False), source, context)
