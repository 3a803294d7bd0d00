"""The float model with its blocks' products in int8, which writes `self` text faster."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from hwqat.grids.layout import WeightLayout
from hwqat.inference.model import frozen_dtype
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.kernels.int8_matmul import LEAST_INT8_SIDE
from hwqat.layers.dense import finish, rows
from hwqat.layers.fused import use_kernels
from hwqat.layers.streaming import spill_module
from hwqat.models.prediction import LanguageModel
from hwqat.models.weights import Weights
from hwqat.sources.source import ModelSource


class _Int8Layer(nn.Module):
    bias: nn.Parameter | None

    def __init__(
        self, load: Callable[[], Tensor], bias: Any, layout: WeightLayout, context: DeviceContext
    ) -> None:
        super().__init__()
        pack = context.kernels.int8_linear
        assert pack is not None
        self.register_parameter("bias", bias)
        self.out_features, self.in_features = layout.features
        self.native = pack(layout.matrix(load()).detach().to(context.device, context.dtype))
        self._load, self._context = load, context

    @cached_property
    def weight(self) -> Tensor:
        """The float weight, for the few models that look at it."""
        return self._load().to(self._context.device, self._context.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return finish(self.native(rows(x).to(self._context.dtype)), x, self.bias)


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
        layer = _Int8Layer(load, model.get_submodule(name).bias, structure.layout(key), context)
        spill_module(layer, spill)
        model.set_submodule(name, layer)
    use_kernels(model, context)
    return LanguageModel(model.to(context.device).requires_grad_(False), source, context)
