"""A frozen float layer whose weight the backend has packed in int8, for products that only steer a choice."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.grids.layout import WeightLayout
from hwqat.kernels.device import DeviceContext
from hwqat.layers.dense import finish, rows


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "Int8Linear") -> Tensor:
        ctx.layer = layer
        return layer.native(x) if len(x) else x.new_empty(0, layer.out_features)  # an expert may get no token

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        layer = ctx.layer
        return layer.transposed(rows(grad)) if len(grad) else grad.new_empty(0, layer.in_features), None


class Int8Linear(nn.Module):
    bias: nn.Parameter | None

    def __init__(
        self,
        load: Callable[[], Tensor],
        bias: Any,
        layout: WeightLayout,
        context: DeviceContext,
        passes_gradients: bool = False,
    ) -> None:
        """Pack the weight that `load` returns. If the layer `passes_gradients`, pack its transpose too."""
        super().__init__()
        pack = context.kernels.int8_linear
        assert pack is not None
        self.register_parameter("bias", bias)
        self.out_features, self.in_features = layout.features
        self.native = pack(matrix := layout.matrix(load()).detach().to(context.device, context.dtype))
        self.transposed = pack(matrix.T) if passes_gradients else None
        self._load, self._context = load, context

    @cached_property
    def weight(self) -> Tensor:
        """The float weight, for the few models that look at it."""
        return self._load().to(self._context.device, self._context.dtype)

    def forward(self, x: Tensor) -> Tensor:
        given = rows(x).to(self._context.dtype)
        product = self.native(given) if self.transposed is None else _Product.apply(given, self)
        return finish(product, x, self.bias)
