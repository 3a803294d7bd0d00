"""A model to run and not to train, whose quantized layers stay packed."""

from typing import Any

import torch
from torch import nn

from hwqat.kernels.device import HOST, DeviceContext
from hwqat.layers.fused import use_kernels
from hwqat.layers.packed import PackedEmbedding, PackedHead, PackedLinear
from hwqat.models.prediction import LanguageModel
from hwqat.models.source import ModelSource
from hwqat.models.weights import Weights


def frozen_dtype(source: ModelSource, context: DeviceContext) -> torch.dtype:
    """For weights that are not trained: the compute dtype if that loses nothing."""
    return context.dtype if source.dtype == context.dtype else torch.float32


def inference_model(
    source: ModelSource, weights: Weights, context: DeviceContext, shardable: bool = False
) -> LanguageModel:
    """On the device, or if `shardable` still on the host. Under an adapter the layers are expanded."""
    dtype, device = frozen_dtype(source, context), HOST if shardable else context.device
    structure, assignment = source.structure, None if source.adapter else weights.assignment
    packed = assignment.of_role("linear") if assignment else {}
    # An embedding of another class has code of its own, such as a scale.
    if assignment and structure.tables[structure.embedding] is nn.Embedding and not shardable:
        packed |= assignment.of_role("table")
    keys = {f"{name}.weight": name for name in packed if f"{name}.weight" not in weights.as_run}
    model = weights.assemble(dtype, without=keys) if keys else source.float_model(weights, dtype)
    tables: dict[str, Any] = {}
    for key, name in keys.items():
        weight: Any = tables.get(structure.ties.get(key, key)) or weights.load(key).to(device)
        if name in structure.tables:
            tables[key] = weight
            model.config.tie_word_embeddings = False  # or tie_weights, which lm-eval calls, would look for it
        if name == structure.embedding:
            model.set_submodule(name, PackedEmbedding(weight, dtype))
            continue
        kind, shape = PackedHead if name == structure.head else PackedLinear, weight.codes.shape
        kernels = context.kernels.for_layer(packed[name], shape, "inference", structure.is_transposed(name))
        model.set_submodule(name, kind(weight, model.get_submodule(name).bias, kernels, shardable))
    use_kernels(model, context)
    return LanguageModel(model.to(device).requires_grad_(False), source, context)
