"""Settling each weight's scheme for the run's target runtime, and any size budget."""

from dataclasses import replace
from pathlib import Path

from hwqat.budget.allocation import allocate_evenly, allocated
from hwqat.budget.choices import Budget
from hwqat.budget.options import plan_budget
from hwqat.config.schema import Kernels, MakingConfig, Quantization
from hwqat.errors import UserError
from hwqat.models.prepare import QuantPlan
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat.targets.quant_plan import plan_quantization
from hwqat.targets.registry import RUNTIMES, find_target
from hwqat.targets.saving import store_of
from hwqat.targets.target import Target


def plan_schemes(
    config: MakingConfig, quant: Kernels, source: ModelSource, log: PlanLog, obstacle: str | None = None
) -> tuple[QuantPlan | None, Budget | None]:
    """Return how the model is quantized, if it is, with its inputs rounded as the target rounds them.

    Under a budget the schemes only stand in, until sensitivity is measured. An `obstacle` rules
    calibration out.
    """
    if source.assignment:
        log.note(f"{source.name} is already quantized; its weights are expanded to float first.")
    if not (isinstance(quant, Quantization) and quant.scheme):
        _checked_runtime(config, source, None, log)
        return None, None
    plan = plan_quantization(source, quant, log, obstacle, config.target)
    schemes, budget = set(plan.assignment.schemes.values()), None
    if target := _checked_runtime(config, source, plan, log):
        target.check_settings(quant)
    if quant.budget_key:
        budget = plan_budget(quant, plan.assignment, target or store_of(source, plan.assignment))
        schemes |= {one.scheme for choice in budget.choices for one in choice.options if one.scheme}
    activations = {one: own for one in schemes if target and (own := target.activations(one))}
    plan = replace(plan, assignment=replace(plan.assignment, activations=activations))
    if budget:
        budget = replace(budget, rest=plan.assignment)
        plan = allocated(plan, budget, allocate_evenly(budget), log)
        log.decide("scheme", f"for each layer, one of {', '.join(sorted({one.name for one in schemes}))}")
        log.decide("size", f"at most {min(budget.bytes, budget.most_bytes) / 1e6:,.2f} MB")
    if target and (found := target.runtime_kernels(plan.assignment)):
        log.decide("served by", found[0])
        for line in found[1]:
            log.note(line)
    return plan, budget


def _checked_runtime(
    config: MakingConfig, source: ModelSource, plan: QuantPlan | None, log: PlanLog
) -> Target | None:
    """Return the runtime's target, or refuse a model that it cannot run as it is trained."""
    if not (runtime := RUNTIMES.get(config.target)):  # transformers' file is `model/` itself
        return None
    target = find_target(runtime.format)(source, None if source.is_only_config else source.tokenizer)
    schemes = dict.fromkeys(plan.assignment.schemes.values() if plan else ())
    if refused := [scheme for scheme in schemes if not target.trains(scheme)]:
        names = ", ".join(target.trained_names())
        raise UserError(f"target={config.target} cannot run {refused[0]}. It runs {names}.")
    if plan and plan.assignment.kv_cache and not target.rounds_cache:
        raise UserError(
            f"target={config.target} has no FP8 cache. Leave quant.kv_cache out, or use target=vllm."
        )
    target.check(plan.assignment if plan else None)
    files = [*runtime.files, *(path.name for path in target.companions(Path(runtime.files[0])))]
    log.decide("target", f"{config.target}, as {', '.join(files)}")
    for line in target.notes:
        log.note(line)
    if lack := target.missing_runtime():
        log.note(f"The result cannot be run here. {lack}")
    return target
