"""Putting one module in the place of another. No class, function or registry of a library is changed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

Kind = TypeVar("Kind", bound=nn.Module)


def as_subclass(module: nn.Module, kind: type[Kind]) -> Kind:
    """Return a module of the subclass `kind`, which shares all that `module` holds."""
    twin = kind.__new__(kind)
    vars(twin).update(vars(module))
    return twin


class _StandIn(nn.Module):
    def __init__(self, original: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(original=original, function=function)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["original"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@contextmanager
def standing_in(model: nn.Module, functions: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Make the model call each function in place of the module of that name, for the time of the block."""
    originals = {name: model.get_submodule(name) for name in functions}
    try:
        for name, original in originals.items():
            model.set_submodule(name, _StandIn(original, functions[name]))
        yield
    finally:
        for name, original in originals.items():
            model.set_submodule(name, original)


@contextmanager
def holding(module: nn.Module, name: str, value: Tensor | None) -> Iterator[None]:
    """Give that parameter of the module the value, if there is one, for the time of the block."""
    original = getattr(module, name)
    try:
        setattr(module, name, original if value is None else nn.Parameter(value.to(original), False))
        yield
    finally:
        setattr(module, name, original)
