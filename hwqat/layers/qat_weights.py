"""Training the weights that are no linear layer's through rounding: embedding, head and experts.

The module keeps its own code. During its forward pass, each parameter is shadowed by its rounded value.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.kernels.layer_kernels import LayerKernels
from hwqat.layers.dense import rows
from hwqat.layers.packed import PackedTable


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, kernels: LayerKernels) -> Tensor:
        return kernels.weight(rows(weight)).view(weight.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Shadowed(nn.Module):
    """Mixed into the class of a module by `shadow`."""

    rounding: dict[str, LayerKernels]
    """By the name of the parameter."""
    enabled: bool

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        values: dict[str, Any] = {name: getattr(self, name) for name in self.rounding}
        if self.enabled and isinstance(self, nn.Embedding):
            # Rows are rounded each for itself, so a table of only those that are looked up will do.
            values["weight"] = nn.functional.embedding(x.flatten(), self.weight, self.padding_idx)
            values["padding_idx"] = None
            x = torch.arange(x.numel(), device=x.device).view_as(x)
        for name, kernels in self.rounding.items() if self.enabled else ():
            values[name] = _StraightThrough.apply(values[name], kernels).to(values[name].dtype)
        with _attributes(self, values):
            return super().forward(x, *args, **kwargs)


def shadow(module: nn.Module, rounding: dict[str, LayerKernels]) -> None:
    kind: type = type(module)
    module.__class__ = _shadowed(kind)
    vars(module).update(rounding=rounding, enabled=True)


def weight_in_use(layer: Any, alias: Tensor | None = None) -> Tensor:
    """The weight that the forward pass of a head multiplies by. `alias` stands for its parameter."""
    if isinstance(layer, PackedTable):
        return layer.expand()
    weight: Tensor = layer.weight if alias is None else alias
    if isinstance(layer, Shadowed) and layer.enabled:
        weight = _StraightThrough.apply(weight, layer.rounding["weight"])
    return weight


@cache
def _shadowed(kind: type) -> type[Shadowed]:
    return type(kind.__name__, (Shadowed, kind), {})


@contextmanager
def _attributes(module: nn.Module, values: dict[str, Any]) -> Iterator[None]:
    """Python looks in an object's own dictionary before torch looks among its parameters."""
    own = vars(module)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)
