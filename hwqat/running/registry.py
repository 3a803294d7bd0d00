"""What a recipe is, and finding the installed ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from hwqat.backend import extensions
from hwqat.backend.entry_points import entry_points
from hwqat.errors import UserError, suggestion

if TYPE_CHECKING:
    from hwqat.config.schema import RunConfig
    from hwqat.output.folder import Output
    from hwqat.output.report import Results
    from hwqat.planning.context import RunContext

GROUP = "hwqat.recipes"
# torchtune's names for the same work.
ALIASES = {
    **{
        f"{theirs}_{where}": ours
        for theirs, ours in {
            "qat": "qat",
            "qat_lora_finetune": "qat-lora",
            "full_finetune": "full",
            "lora_finetune": "lora",
            "knowledge_distillation": "distill",
            "lora_dpo": "dpo",
            "full_dpo": "dpo",
        }.items()
        for where in ("single_device", "distributed")
    },
    "eleuther_eval": "eval",
    "dev/generate_v2": "generate",
    "dev/generate_v2_distributed": "generate",
}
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
    prepare: Callable[[Config, RunContext], Job]
    example: Callable[[Any], dict[str, Any]]
    """Of `hwqat.testing.Assets`, a config that runs in a moment. The conformance suite runs it."""
    makes_model: bool = True
    """If not, the run needs no `output_dir`, and harms nothing in one."""


def recipe_names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def ready_configs() -> dict[str, Path]:
    """Return the YAML files in each recipe package's `configs` folder. Line 1 says what each is for."""
    packages = {point.module.partition(".")[0] for point in entry_points(group=GROUP)}
    specs = filter(None, map(find_spec, packages))
    folders = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    return dict(sorted((path.stem, path) for folder in folders for path in folder.glob("configs/*.yaml")))


def recipe_named(written: str) -> str:
    """Return the name that a recipe is registered by, given that in any case, or torchtune's name for it."""
    usual = ALIASES.get(written, written.lower().replace("_", "-"))
    return usual if usual in (names := recipe_names()) and written not in names else written


def is_built_in(name: str) -> bool:
    points = entry_points(group=GROUP).select(name=name)
    return any(point.dist and point.dist.name == "hwqat" for point in points)


def find_recipe(name: str) -> Recipe[Any]:
    extensions.hide()
    for point in entry_points(group=GROUP).select(name=recipe_named(name)):
        recipe: Recipe[Any] = point.load()
        return recipe
    raise UserError(f"There is no recipe {name}. {suggestion(name, recipe_names())}")
