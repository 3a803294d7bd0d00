"""Training the weights that are no linear layer's through rounding: embedding, head and experts.

Such a module keeps its own code, which differs from family to family. Hooks show it the rounded weights for
the time of its forward pass, as those of `torch.nn.utils.prune` show it the pruned ones.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hwqat.kernels.layer_kernels import LayerKernels
from hwqat.layers.weight_quantizer import WeightQuantizer


class WeightRounding(WeightQuantizer):
    """Becomes the child `weight_rounding` of the module whose weights it rounds. Its scales stay fixed."""

    is_bypassed = False
    """Whether the weights are frozen at their rounded values, so that a pass need not round them."""

    def __init__(self, owner: nn.Module, by_weight: dict[str, LayerKernels], positive_scales: bool) -> None:
        super().__init__(by_weight, positive_scales)
        owner.weight_rounding = self
        owner.register_forward_pre_hook(self._show)
        owner.register_forward_hook(self._hide, always_call=True)

    def rounded(
        self, name: str, weight: Tensor, dtype: torch.dtype | None = None, ids: Tensor | None = None
    ) -> Tensor:
        """Return the rounded values, whose gradient goes straight through to `weight`.

        With `ids`, `weight` has only those rows of an embedding.
        """
        if self.is_bypassed or not self.enabled:
            return weight
        kernels, rounded = self.by_weight[name], weight.to(dtype or weight.dtype, copy=True)
        if (params := self.params(name)) and ids is not None:
            params = params.rows(ids.flatten())
        values = kernels.decode(kernels.encode(weight.detach(), params))
        rounded.detach().copy_(kernels.layout.from_rows(values))
        return rounded

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _show(self, owner: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        values: dict[str, Any] = {name: getattr(owner, name) for name in self.by_weight}
        ids = None
        if isinstance(owner, nn.Embedding) and args:
            ids = args[0]
            # Rows are rounded each for itself, so only those that are looked up are needed.
            values = {"weight": nn.functional.embedding(ids.flatten(), owner.weight, owner.padding_idx)}
            values["padding_idx"] = None
            args = torch.arange(ids.numel(), device=ids.device).view_as(ids), *args[1:]
        elif self.enabled and args and (kernels := self.by_weight.get("weight")) and kernels.activations:
            args = kernels.round_straight_through(args[0]), *args[1:]  # of a head
        values |= {name: self.rounded(name, values[name], ids=ids) for name in self.by_weight}
        own = vars(owner)  # Python looks here before torch looks among the parameters
        own.update(values, hidden_attributes={name: own[name] for name in values if name in own})
        return args

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _hide(self, owner: nn.Module, *_: Any) -> None:
        own = vars(owner)
        for name in self.by_weight:
            own.pop(name, None)
        own.update(own.pop("hidden_attributes", {}))


def weight_rounding(module: nn.Module) -> WeightRounding | None:
    return getattr(module, "weight_rounding", None)
