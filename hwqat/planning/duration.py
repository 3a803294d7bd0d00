"""Roughly how long a run takes, from the model's shapes and one timed product."""

import time

import torch

from hwqat.distributed import world
from hwqat.kernels.device import DeviceContext
from hwqat.pipeline.run import RunPlan
from hwqat.planning.stage_memory import BlockSizes

LEAST_TIMED_PARAMETERS = 10**7  # below this, starting takes longer than working
# These were fitted to SmolLM2-135M on a CPU.
HALF_RATE_WIDTH = 250  # at this width, norms, attention and rounding take as long as fp32 products
WRITING, CALIBRATING, BUDGETING, STEPPING = 1.5, 5.5, 1, 3.5  # what a token costs, in forward passes
SEARCH = 10_000  # in operations a weight
SECONDS_AN_INPUT = 5e-5  # inputs are rounded one after the other, however fast the device is


def log_time(plan: RunPlan) -> float:
    """Write the time in the plan, and return the seconds of training. A tiny model gets none, and 0."""
    data, context, structure = plan.data, plan.setup.context, plan.setup.source.structure
    held_out = data.held_out.tokens + data.validation.tokens + data.self_eval_rows * data.self_length
    if not held_out or structure.parameters < LEAST_TIMED_PARAMETERS:
        return 0
    sizes, tokens = BlockSizes.of(structure), calibration_tokens(plan)
    rate = _rate(context, context.dtype)
    fp32_rate = _rate(context, torch.float32)
    has_budget = bool(plan.budget)
    passes = (
        WRITING * sum(rows * length for rows, length in data.to_write) + (1 + len(plan.stages)) * held_out
    )
    passes += tokens * (CALIBRATING + BUDGETING * has_budget)
    stepping = STEPPING * plan.training.tokens(data) / world.size() if plan.training else 0
    each = 2 * structure.parameters * (1 / rate + HALF_RATE_WIDTH / sizes.width / fp32_rate)
    seconds = (passes + stepping) * each
    if tokens:
        grams = 2 * tokens * len(structure.blocks) * sizes.squared_inputs * (1 + has_budget)
        seconds += (grams + SEARCH * structure.parameters) / fp32_rate
        seconds += SECONDS_AN_INPUT * len(structure.blocks) * sizes.inputs
    amount = f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{max(2, seconds / 60):.0f} minutes"
    plan.log.decide("time", f"roughly {amount} in all")
    return stepping * each


def calibration_tokens(plan: RunPlan) -> int:
    """Return how many tokens calibration reads. A run that has a checkpoint is past that."""
    data = plan.data
    available = data.own_calibration.tokens + data.self_calibration_rows * data.self_length
    return 0 if plan.resumed else min(plan.setup.calibration_tokens, available or data.train_tokens)


def _rate(context: DeviceContext, dtype: torch.dtype) -> float:
    """Return the operations a second. The matrices grow until a product takes long enough to time."""
    matmul, size, seconds = context.backend.matmul(dtype) or torch.mm, 256, 0.0
    while seconds < 0.002 and size < 4096:
        size, times = size * 2, []
        x = torch.ones(size, size, dtype=dtype, device=context.device)
        for _ in range(3):
            started = time.perf_counter()
            matmul(x, x.T)
            context.backend.synchronize()
            times.append(time.perf_counter() - started)
        seconds = min(times)
    return 2 * size**3 / seconds
