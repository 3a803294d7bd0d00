"""Spending a budget's bytes on the weights where they save the most KL."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from hwqat.budget.choices import Budget
from hwqat.budget.knapsack import Knapsack
from hwqat.budget.loss_estimate import estimate_losses
from hwqat.calibration.calibration_set import CalibrationSet
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import grid_of
from hwqat.models.prepare import QuantPlan
from hwqat.output.report import BitAllocation, Estimate
from hwqat.output.stage_cache import StageCache, Tensors
from hwqat.plan_log import PlanLog

CURVE_POINTS = 40


def allocate(data: CalibrationSet, budget: Budget, signed: bool, cache: StageCache) -> BitAllocation:
    """Return the schemes with the least estimated KL that fit the budget.

    The estimates do not depend on the size, and the cache keeps the lead's, so that the ranks agree.
    """
    ties = budget.rest.structure.ties
    wanted = {
        key: [one.scheme for one in choice.options if one.scheme]
        for choice in budget.choices
        for key in choice.keys
        if key not in ties
    }

    def estimate() -> Tensors:
        found = estimate_losses(data, wanted, signed)
        return {
            key: torch.tensor([found[key][one] for one in wanted[key]], dtype=torch.float64) for key in wanted
        }

    stored = cache.given(repr(wanted), signed).tensors("estimates", estimate)
    found = _best(budget, {key: dict(zip(wanted[key], stored[key].tolist(), strict=True)) for key in wanted})
    return found if data.sensitivity.count else BitAllocation(schemes=found.schemes)


def allocate_evenly(budget: Budget) -> BitAllocation:
    """Allocate as if all weights mattered alike, and each bit halved the error. The plan shows this."""
    structure = budget.rest.structure

    def loss(key: str, scheme: Scheme) -> float:
        return float(
            structure.shapes[key].numel() / 4 ** grid_of(scheme).bits_per_weight(structure.width(key))
        )

    losses = {
        key: {one.scheme: loss(key, one.scheme) for one in own.options if one.scheme}
        for own in budget.choices
        for key in own.keys
    }
    return BitAllocation(schemes=_best(budget, losses).schemes)


def allocated(plan: QuantPlan, budget: Budget, allocation: BitAllocation, log: PlanLog) -> QuantPlan:
    """Return the plan with the allocation's schemes, and write those in the log."""
    assignment = budget.assignment(allocation.schemes)
    size = budget.fixed_bytes + sum(option.bytes for option in budget.picked(allocation.schemes))
    log.decide("scheme", str(assignment))
    log.decide("size", f"{size / 1e6:,.2f} MB, of the {budget.bytes / 1e6:,.2f} MB allowed")
    if serving := budget.serving:
        log.decide("serving", f"{serving.as_sum(size)}, of the {serving.memory / 1e6:,.1f} MB allowed")
    return replace(plan, assignment=assignment)


def _best(budget: Budget, losses: Mapping[str, Mapping[Scheme, float]]) -> BitAllocation:
    choices = budget.choices
    sizes = [[one.bytes for one in choice.options] for choice in choices]
    totals = [
        [
            sum(losses[key][one.scheme] for key in own.keys if one.scheme and key in losses)
            for one in own.options
        ]
        for own in choices
    ]
    knapsack, fixed = Knapsack(sizes, totals), budget.fixed_bytes
    picked = zip(choices, knapsack.pick(budget.bytes - fixed), strict=True)
    along = dict.fromkeys(
        np.linspace(budget.least_bytes, budget.most_bytes, CURVE_POINTS).astype(int).tolist()
    )
    return BitAllocation(
        schemes={choice.keys[0]: choice.options[index].name for choice, index in picked},
        estimates=[Estimate(bytes=size, kl=knapsack.loss(size - fixed)) for size in along],
    )
