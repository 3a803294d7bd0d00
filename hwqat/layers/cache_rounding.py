"""`quant.kv_cache=fp8`: rounding keys and values on their way into the cache, with a scale for each head.

An attention module gives them to its cache's `update`, after the rotary embedding. So a hook hands it a cache
that rounds them first, even in a pass that has none.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.errors import UserError
from hwqat.grids.layout import WeightLayout
from hwqat.grids.schemes import make_scheme
from hwqat.grids.tensors import QuantParams
from hwqat.kernels.choosing import KernelChooser
from hwqat.layers.weight_quantizer import Rounding

ARGUMENTS = "cache", "past_key_values"  # the second in transformers before 5.24
Pair = tuple[Tensor, Tensor]


class CacheRounding(Rounding):
    """Becomes the child `cache_rounding` of an attention module."""

    scales: Tensor
    """(2, heads), of the keys and of the values. Calibration sets them if they are a parameter."""
    instead: Callable[[Tensor, Tensor], Pair] | None = None
    """What calibration calls on the keys and values, in place of the rounding."""

    def __init__(self, attention: nn.Module, scales: Tensor, size: int, chooser: KernelChooser) -> None:
        """Attach it, for heads of that `size`."""
        super().__init__()
        self.scales = scales if isinstance(scales, nn.Parameter) else nn.Buffer(scales, persistent=False)
        self.size = size
        self.use(chooser)
        accepted = inspect.signature(attention.forward).parameters
        self._argument = next(name for name in ARGUMENTS if name in accepted)
        attention.cache_rounding = self
        attention.register_forward_pre_hook(self._intercept, with_kwargs=True)
        attention.register_forward_hook(self._check, with_kwargs=True)

    def use(self, chooser: KernelChooser) -> None:
        """Take the kernels of FP8 weights: with a head for a row, the arithmetic is theirs."""
        layout = WeightLayout(torch.Size([self.scales.shape[1], self.size]))
        self.kernels = chooser.for_layer(make_scheme("fp8"), layout)

    def values(self, x: Tensor, scales: Tensor) -> Tensor:
        """Round (rows, heads, length, size) keys or values under their (heads,) scales."""
        by_token = x.detach().transpose(1, 2)  # which is how they usually lie
        steps = scales.float().expand(by_token.shape[:-1]).reshape(-1, 1).contiguous()
        codes = self.kernels.encode(by_token.reshape(len(steps), -1), QuantParams(steps, steps))
        return self.kernels.decode(codes).view(by_token.shape).transpose(1, 2).to(x.dtype)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, keys: Tensor, values: Tensor) -> Pair:
        if self.instead:
            return self.instead(keys, values)
        if {x.shape[1::2] for x in (keys, values)} != {(self.scales.shape[1], self.size)}:
            raise UserError("This model's cache has other heads than its config says. Unset quant.kv_cache.")
        return self._straight_through(keys, 0), self._straight_through(values, 1)

    def _straight_through(self, x: Tensor, which: int) -> Tensor:
        rounded = self.values(x, self.scales.detach()[which])
        return rounded + (x - x.detach()) if x.requires_grad else rounded

    def _intercept(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.enabled or self.instead):
            return None
        return args, kwargs | {self._argument: _RoundingCache(self, kwargs.get(self._argument))}

    def _check(self, attention: nn.Module, _: Any, kwargs: dict[str, Any], __: Any) -> None:
        if isinstance(cache := kwargs.get(self._argument), _RoundingCache) and not cache.is_updated:
            name = type(attention).__name__
            raise UserError(f"{name} does not put its keys into the cache. Unset quant.kv_cache.")


class _RoundingCache:
    def __init__(self, rounding: CacheRounding, cache: Any) -> None:
        self._rounding, self._cache, self.is_updated = rounding, cache, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        pair, self.is_updated = self._rounding(keys, values), True
        return pair if self._cache is None else self._cache.update(*pair, *args, **kwargs)


def cache_roundings(model: nn.Module) -> dict[nn.Module, CacheRounding]:
    """Return each attention module whose cache is rounded, with what rounds it."""
    found = ((one, one._modules.get("cache_rounding")) for one in model.modules())
    return {attention: rounding for attention, rounding in found if isinstance(rounding, CacheRounding)}
