"""`target`: planning for a runtime, and ending the run with its file."""

import shlex
from dataclasses import replace
from pathlib import Path

from hwqat.budget.allocation import allotted, evenly
from hwqat.budget.options import plan_budget
from hwqat.config.schema import Kernels, MakingConfig, Quantization
from hwqat.distributed import collectives, world
from hwqat.errors import UserError
from hwqat.models.prepare import QuantPlan
from hwqat.output.folder import Output
from hwqat.output.report import TargetRecord
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat.targets.exporting import checked_target, write_checked
from hwqat.targets.registry import RUNTIMES, find_target
from hwqat.targets.saving import store_of
from hwqat.targets.target import Target
from hwqat.terminal import say


def for_target(
    config: MakingConfig, quant: Kernels, source: ModelSource, plan: QuantPlan | None, log: PlanLog
) -> QuantPlan | None:
    """Refuse what the runtime cannot run as it is trained, round inputs as it does, and fit any budget."""
    target = _runtime_for(config, source, plan, log)
    if not (plan and isinstance(quant, Quantization)):
        return plan
    schemes = set(plan.assignment.schemes.values())
    if target:
        target.check_settings(quant)
    if quant.budget_key:
        budget = plan_budget(quant, plan.assignment, target or store_of(source, plan.assignment))
        schemes |= {one.scheme for choice in budget.choices for one in choice.options if one.scheme}
        plan = allotted(replace(plan, budget=budget), evenly(budget), log)
        log.decide("scheme", f"for each layer, one of {', '.join(sorted({one.name for one in schemes}))}")
        log.decide("size", f"at most {min(budget.bytes, budget.most_bytes) / 1e6:,.2f} MB")
    return replace(plan, input_blocks={one: target.input_block(one) for one in schemes}) if target else plan


def _runtime_for(
    config: MakingConfig, source: ModelSource, plan: QuantPlan | None, log: PlanLog
) -> Target | None:
    if not (runtime := RUNTIMES.get(config.target)):  # transformers' file is `model/` itself
        return None
    target = find_target(runtime.format)(source, source.tokenizer)
    schemes = dict.fromkeys(plan.assignment.schemes.values() if plan else ())
    if refused := [scheme for scheme in schemes if not target.trains(scheme)]:
        names = ", ".join(target.trained_names())
        raise UserError(f"target={config.target} cannot run {refused[0]}. It runs {names}.")
    target.check(plan.assignment if plan else None)
    files = [*runtime.files, *(path.name for path in target.companions(Path(runtime.files[0])))]
    log.decide("target", f"{config.target}, as {', '.join(files)}")
    for line in target.notes:
        log.note(line)
    if lack := target.missing_runtime():
        log.note(f"The result cannot be run here. {lack}")
    return target


def deliver(config: MakingConfig, output: Output) -> TargetRecord:
    """From the run's saved model. Every rank calls it, and the lead acts."""
    runtime = RUNTIMES[config.target]

    def write() -> TargetRecord:
        say(f"Writing {runtime.files[0]}")
        with world.assuming(1, 1):
            source = ModelSource(str(output / "model"), config.trust_remote_code)
            target, path = checked_target(find_target(runtime.format), source), output / runtime.files[0]
            if not target.is_file:
                path.mkdir()
            done = write_checked(target, source, path)
            target.write_beside(path)
        return TargetRecord(
            name=config.target, path=str(path), bytes=done.bytes, checked_by=done.checked_by, notes=done.notes
        )

    def write_or_keep_model() -> TargetRecord:
        try:
            return write()
        except BaseException:
            kept = output.keep_aside("model")
            command = f"hwqat export {shlex.quote(str(kept))} --format {runtime.format} --output PATH"
            say(f"The model itself is finished, and is kept as {kept}. To try its export again: {command}")
            raise

    return collectives.on_lead(write_or_keep_model)
