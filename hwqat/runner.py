"""Running a recipe: check, plan, then work. Torch is imported only once a run starts."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hwqat.backend.discovery import select
from hwqat.recipe import find_recipe
from hwqat.terminal import say

if TYPE_CHECKING:
    from hwqat.formats.report import Report


def run(
    recipe: str,
    device: str = "auto",
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    overrides: Sequence[str] = (),
    dry_run: bool = False,
    overwrite: bool = False,
) -> Report:
    """Run a recipe as `hwqat run` does, and return its report.

    `config` is a mapping, with nested or dotted keys, or a YAML file; `overrides` are `KEY=VALUE`.
    A dry run prints the plan and reports only that. Raises `UserError` or `RunError`.
    """
    backend = select(device)  # first, so that a vendor's package cannot break torch's import

    from hwqat.backend.plan import Plan
    from hwqat.config.loading import load_config
    from hwqat.formats.output import Output
    from hwqat.formats.report import PlanRecord, Report, Results

    chosen = find_recipe(recipe)
    settings = load_config(chosen.config, config, overrides)
    if settings.output_dir is None and chosen.makes_model:
        settings = settings.model_copy(update={"output_dir": f"outputs/{recipe}"})
    output = Output(settings, recipe, chosen.makes_model, overwrite)
    backend.activate()
    plan = Plan(backend, settings.dtype)
    job = chosen.prepare(settings, plan)
    if output.folder:
        plan.decisions["output"] = str(output.folder)

    def report(results: Results) -> Report:
        record = PlanRecord(decisions=plan.decisions, notes=plan.notes)
        return Report(recipe=recipe, backend=backend.name, plan=record, **dict(results))

    if dry_run:
        print(plan.show())
        return report(Results())
    with output.claim(job.config):
        say(plan.show())
        finished = report(job.run(output))
        output.finish(finished)
    return finished
