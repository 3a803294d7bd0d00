"""What the user asked to run, in hwqat's terms, be it by a ready config's name or in torchtune's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hwqat.config.loading import read_file
from hwqat.config.torchtune.document import is_torchtune
from hwqat.config.torchtune.translate import translate
from hwqat.errors import UserError, suggestion
from hwqat.running.registry import ready_configs, recipe_named


@dataclass(frozen=True)
class Request:
    recipe: str
    settings: Mapping[str, Any]
    overrides: Sequence[str] = ()
    notes: Sequence[str] = field(default_factory=list)
    device: str | None = None
    resume: bool = False


def read_request(
    recipe: str | None, config: Mapping[str, Any] | str | os.PathLike[str] | None, overrides: Sequence[str]
) -> Request:
    """Return the request in hwqat's terms. `recipe` may be None only for a torchtune config."""
    if recipe and recipe.startswith("ppo"):
        raise UserError("hwqat has no PPO. Its dpo recipe learns from preferences.")
    recipe = recipe and recipe_named(recipe)
    settings = config if isinstance(config, Mapping) else read_file(_find(config)) if config else {}
    if is_torchtune(settings):
        done = translate(settings, overrides, recipe)
        return Request(done.recipe, done.settings, (), done.notes, done.device, done.resume)
    if recipe is None:
        raise UserError(f"{config} is not a torchtune config: no section of it has a _component_.")
    return Request(recipe, settings, overrides)


def _find(config: str | os.PathLike[str]) -> Path:
    path = Path(config).expanduser()
    if path.exists() or path.suffix in (".yaml", ".yml"):
        return path
    ready = ready_configs()
    if str(config) not in ready:
        raise UserError(
            f"--config {config} is neither a file nor a ready config. {suggestion(str(config), ready)}\n"
            "For one of torchtune's built-in configs, give its YAML file."
        )
    return ready[str(config)]
