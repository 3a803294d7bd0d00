"""What a recipe is, and finding the installed ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from hwqat.backend import extensions
from hwqat.errors import UserError, suggestion
from hwqat.terminal import hush_imports

if TYPE_CHECKING:
    from hwqat.backend.plan import Plan
    from hwqat.config.schema import RunConfig
    from hwqat.formats.output import Output
    from hwqat.formats.report import Results
    from hwqat.testing import Assets

GROUP = "hwqat.recipes"
Config = TypeVar("Config", bound="RunConfig")


class Job(Protocol):
    """A run that has been checked and planned, and has loaded no weights yet."""

    @property
    def config(self) -> RunConfig:
        """With what the plan settled filled in."""

    def run(self, output: Output) -> Results: ...


@dataclass(frozen=True, kw_only=True)
class Recipe(Generic[Config]):
    summary: str
    config: type[Config]
    prepare: Callable[[Config, Plan], Job]
    example: Callable[[Assets], dict[str, Any]]
    """A config that runs in a moment on tiny generated files. The conformance suite runs it."""
    makes_model: bool = True
    """If not, the run needs no `output_dir`, and harms nothing in one."""


def recipe_names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def find_recipe(name: str) -> Recipe[Any]:
    extensions.hide()
    hush_imports()
    for point in entry_points(group=GROUP, name=name):
        recipe: Recipe[Any] = point.load()
        return recipe
    raise UserError(f"There is no recipe {name}. {suggestion(name, recipe_names())}")
