"""The float model with its blocks' products in int8, which writes `self` text faster."""

from functools import partial

from hwqat.inference.model import frozen_dtype
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.kernels.int8_matmul import LEAST_INT8_SIDE
from hwqat.layers.fused import use_kernels
from hwqat.layers.int8_linear import Int8Linear
from hwqat.layers.streaming import spill_module
from hwqat.models.prediction import LanguageModel
from hwqat.models.weights import Weights
from hwqat.sources.source import ModelSource


def int8_model(source: ModelSource, weights: Weights, context: DeviceContext) -> LanguageModel | None:
    """Return the model on the device, or None if the backend or the model has nothing to gain by it.

    The head stays in float: in some families its input has a few large channels, which would drown the rest.
    """
    structure, memory = source.structure, context.memory
    is_streamed = memory.streams_blocks and context.device != HOST
    # Stacks of experts have no such kernel, and a recurrence might add the errors up.
    is_dense = not (structure.experts or structure.routers or structure.is_recurrent)
    if not (context.kernels.int8_linear and is_dense) or source.adapter or is_streamed:
        return None
    names = [name for name in structure.linear if name not in structure.tower_layers]
    keys = [key for name in names if min(structure.shapes[key := f"{name}.weight"]) >= LEAST_INT8_SIDE]
    if not keys:
        return None
    dtype, tied = frozen_dtype(source, context), {*structure.ties, *structure.ties.values()}
    spill = memory.spill_for(context.device, structure.parameters)
    model = weights.assemble(dtype, without=set(keys) - tied, spill=spill)
    for key in memory.each(keys):
        load, name = partial(weights.floats, structure.ties.get(key, key), dtype), key.removesuffix(".weight")
        layer = Int8Linear(load, model.get_submodule(name).bias, structure.layout(key), context)
        spill_module(layer, spill)
        model.set_submodule(name, layer)
    use_kernels(model, context)
    return LanguageModel(model.to(context.device).requires_grad_(False), source, context)
