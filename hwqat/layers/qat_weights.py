"""Training the weights that are no linear layer's through rounding: embedding, head and experts.

Such a module keeps its own code, which differs from family to family. Hooks show it the rounded weights for
the time of its forward pass, as those of `torch.nn.utils.prune` show it the pruned ones.
"""

from collections.abc import Collection
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.grids.tensors import QuantParams
from hwqat.kernels.layer_kernels import LayerKernels
from hwqat.layers.dense import rows


class WeightRounding(nn.Module):
    """After `add_fit` a weight has fixed scales, for calibration to fill. Else each pass takes the range."""

    def __init__(
        self, owner: nn.Module, kernels: dict[str, LayerKernels], transposed: Collection[str] = ()
    ) -> None:
        """Becomes a child of `owner`. `kernels` and `transposed` go by the name of its parameter."""
        super().__init__()
        self.kernels = kernels
        self.transposed = transposed
        self.enabled = True
        self.positive_scales = False
        owner.weight_rounding = self
        owner.register_forward_pre_hook(self._show)
        owner.register_forward_hook(self._hide, always_call=True)

    def add_fit(self, name: str, weight: Tensor, positive_scales: bool, device: str | None = None) -> None:
        *heights, width = self.oriented(name, weight).shape
        blank = self.kernels[name].grid.params_by_range(torch.zeros(1, width, device="cpu")).parts()
        for part in sorted(blank.keys() - {"spacing"}):
            ones = torch.ones(prod(heights), blank[part].shape[1], device=device or weight.device)
            setattr(self, _key(name, part), nn.Parameter(ones, False))
        self.positive_scales = positive_scales

    def fit(self, name: str = "weight") -> QuantParams | None:
        scales, zero_points = (getattr(self, _key(name, part), None) for part in ("scales", "zero_points"))
        return None if scales is None else QuantParams(scales, scales, zero_points).map(Tensor.detach)

    def set_fit(self, name: str, fit: QuantParams, rows: slice) -> None:
        for part, values in fit.parts().items():
            if part != "spacing":
                getattr(self, _key(name, part))[rows] = values

    def rounded(
        self, name: str, weight: Tensor, dtype: torch.dtype | None = None, ids: Tensor | None = None
    ) -> Tensor:
        """The rounded values, whose gradient goes straight through to `weight`, a table's rows `ids`."""
        if not self.enabled:
            return weight
        kernels, rounded = self.kernels[name], weight.to(dtype or weight.dtype, copy=True)
        if (fit := self.fit(name)) and ids is not None:
            fit = fit.rows(ids.flatten())
        given, made = (self.oriented(name, x.detach()) for x in (weight, rounded))
        made.copy_(kernels.decode(kernels.encode(rows(given).contiguous(), fit)).view(given.shape))
        return rounded

    def oriented(self, name: str, weight: Tensor) -> Tensor:
        """With the inputs last."""
        return weight.mT if name in self.transposed else weight

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _show(self, owner: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        values: dict[str, Any] = {name: getattr(owner, name) for name in self.kernels}
        ids = None
        if isinstance(owner, nn.Embedding) and args:
            ids = args[0]
            # Rows are rounded each for itself, so a table of only those that are looked up will do.
            values = {"weight": nn.functional.embedding(ids.flatten(), owner.weight, owner.padding_idx)}
            values["padding_idx"] = None
            args = torch.arange(ids.numel(), device=ids.device).view_as(ids), *args[1:]
        values |= {name: self.rounded(name, values[name], ids=ids) for name in self.kernels}
        own = vars(owner)  # Python looks here before torch looks among the parameters
        own.update(values, hidden_attributes={name: own[name] for name in values if name in own})
        return args

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _hide(self, owner: nn.Module, *_: Any) -> None:
        own = vars(owner)
        for name in self.kernels:
            own.pop(name, None)
        own.update(own.pop("hidden_attributes", {}))


def _key(name: str, part: str) -> str:
    """The parameter that holds that part of the fit of the owner's `name`."""
    return part if name == "weight" else f"{name}_{part}"


def weight_rounding(module: nn.Module) -> WeightRounding | None:
    return getattr(module, "weight_rounding", None)
