"""`hwqat.run`. It chooses the device before torch is imported."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hwqat.backend.discovery import select
from hwqat.distributed import world
from hwqat.errors import UserError
from hwqat.running.registry import find_recipe, is_built_in, recipe_names
from hwqat.signals import check_system, stopping_at_once
from hwqat.stopwatch import Stopwatch
from hwqat.terminal import ignoring_broken_stderr

if TYPE_CHECKING:
    from hwqat.backend.facade import Backend
    from hwqat.output.report import Report


def run(
    recipe: str,
    device: str | None = None,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    overrides: Sequence[str] = (),
    dry_run: bool = False,
    overwrite: bool = False,
    resume: bool = False,
) -> Report:
    """Run a recipe as `hwqat run` does, and return its report.

    `config` is a mapping, with nested or dotted keys, a YAML file of hwqat's or torchtune's, or a ready
    config's name; `overrides` are `KEY=VALUE`. `device` is `auto` unless a torchtune config names one.
    A dry run prints the plan and reports only that. Raises `UserError` or `RunError`, and after SIGINT,
    SIGTERM or SIGHUP a `KeyboardInterrupt`. Under torchrun or srun, call it on every rank.
    """
    timing = Stopwatch("start-up")
    check_system()
    from hwqat.config.loading import check_keys
    from hwqat.running.request import read_request

    request = read_request(recipe, config, overrides)
    # Another package's recipe may import transformers, which must not look for devices before the probes do.
    if is_built_in(request.recipe) or request.recipe not in recipe_names():
        check_keys(find_recipe(request.recipe).config, request.settings, request.overrides)
    try:  # before torch is imported, so that a vendor's package cannot break that
        backend = _select_for_rank(device or request.device or "auto")
    except UserError as error:
        if device or not request.device:
            raise
        raise UserError(
            f"{error}\nThe config says device: {request.device}. --device auto wins over that."
        ) from None

    from hwqat.running.launching import launch

    with stopping_at_once(), ignoring_broken_stderr():
        return launch(request, backend, timing, dry_run, overwrite, resume or request.resume)


def _select_for_rank(device: str) -> Backend:
    """Return the backend on the device with this rank's number. Ranks on the host share one device."""
    backend = select(device)
    if world.size() == 1 or backend.device.index is None:
        return backend
    if ":" in device:
        raise UserError(f"--device {device} names one device for several ranks. Use --device {backend.name}.")
    # Slurm may show each task only its own device.
    alone = world.started_by_srun() and len(backend.probe.devices) == 1
    return backend if alone else select(f"{backend.name}:{world.local_rank()}")
