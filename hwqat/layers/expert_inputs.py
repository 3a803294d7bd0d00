"""Rounding the inputs of both products of a stack of experts.

transformers has several implementations of a stack, and none lets a hook in between its two products. So a
stack whose inputs are rounded gets the forward pass here, which knows it by their common interface.
"""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.kernels.layer_kernels import LayerKernels
from hwqat.layers.dense import dense
from hwqat.layers.weight_quantizer import WeightQuantizer, quantizer_of

LAST = "down_proj"


def can_round_inputs(mixture: nn.Module) -> bool:
    """Return whether the stack has transformers' common interface, and nothing after its last product."""
    return hasattr(mixture, "has_gate") and not getattr(mixture, "has_post_expert_norm", False)


def first_matrix(mixture: Any) -> str:
    return "gate_up_proj" if getattr(mixture, "has_gate", True) else "up_proj"


def activated(mixture: Any, z: Tensor) -> Tensor:
    """Return the input of the last product, given the output of the first."""
    inner: Tensor = mixture._apply_gate(z) if mixture.has_gate else mixture.act_fn(z)
    return inner


class FrozenInputs(WeightQuantizer):
    """Holds the kernels and the stored scales of a stack whose weights are rounded already."""

    def __init__(self, by_weight: dict[str, LayerKernels], scales: Mapping[str, Tensor]) -> None:
        super().__init__(by_weight)
        for name, scale in scales.items():
            self.register_buffer(name, scale.clone(), persistent=False)

    def stored_input_scale(self, name: str = "weight") -> Tensor | None:
        return self._buffers.get(name)


def round_expert_inputs(mixture: nn.Module, frozen: FrozenInputs | None = None) -> None:
    """Make the stack round its inputs as its own quantizer says, or else as the `frozen` one does."""
    if frozen:
        mixture.frozen_inputs = frozen
    vars(mixture)["forward"] = MethodType(_forward, mixture)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(mixture: Any, *args: Tensor, **kwargs: Tensor) -> Any:
    quantizer = quantizer_of(mixture) or mixture.frozen_inputs
    x, chosen, shares = (one.flatten(0, -2) for one in (*args, *kwargs.values()))
    if not (quantizer.enabled and x.numel()):
        return type(mixture).forward(mixture, *args, **kwargs)
    numbers, order = chosen.flatten().sort(stable=True)
    counts = torch.bincount(numbers.cpu(), minlength=len(getattr(mixture, LAST))).tolist()

    def product(name: str, x: Tensor, spread: Callable[[Tensor], Tensor]) -> Tensor:
        kernels = quantizer.by_weight[name]
        x = kernels.round_straight_through(x.to(kernels.dtype), quantizer.stored_input_scale(name))
        matrices = kernels.layout.matrix(getattr(mixture, name)).unbind()
        biases = getattr(mixture, f"{name}_bias").unbind() if mixture.has_bias else [None] * len(matrices)
        each = zip(spread(x).split(counts), matrices, biases, strict=True)
        return torch.cat([dense(*one, kernels.matmul, kernels.dtype) for one in each if len(one[0])])

    def by_expert(x: Tensor) -> Tensor:
        return x.repeat_interleave(chosen.shape[1], 0)[order]

    inner = activated(mixture, product(first_matrix(mixture), x, by_expert))
    outputs = product(LAST, inner, lambda x: x)[order.argsort()].view(*chosen.shape, -1)
    return (outputs * shares.unsqueeze(2)).sum(1).to(x.dtype).view_as((*args, *kwargs.values())[0])
