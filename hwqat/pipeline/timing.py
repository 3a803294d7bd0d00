"""A rough time for a run: a count of its arithmetic, over the rate of one timed product."""

import time

import torch

from hwqat.data.splits import Splits
from hwqat.distributed import world
from hwqat.kernels.device import DeviceContext
from hwqat.pipeline.job import ModelJob
from hwqat.planning.costs import BlockSizes

LEAST_PARAMETERS = 10**7  # below this, starting takes longer than working
# These were fitted to SmolLM2-135M on a CPU.
HALF_RATE_WIDTH = 250  # at this width, norms, attention and rounding take as long as fp32 products
WRITING, CALIBRATING, BUDGETING, STEPPING = 1.5, 5.5, 1, 3.5  # what a token costs, in forward passes
SEARCH = 10_000  # in operations a weight
SECONDS_AN_INPUT = 5e-5  # inputs are rounded one after the other, however fast the device is


def note_time(job: ModelJob) -> None:
    structure, context = job.setup.source.structure, job.setup.context
    if job.data and structure.parameters >= LEAST_PARAMETERS:
        minutes = _seconds(job, job.data, _rate(context, context.dtype), _rate(context, torch.float32)) / 60
        amount = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(2, minutes):.0f} minutes"
        job.planned_in.log.decide("time", f"roughly {amount} in all")


def _seconds(job: ModelJob, data: Splits, rate: float, fp32_rate: float) -> float:
    setup, structure = job.setup, job.setup.source.structure
    sizes, tokens = BlockSizes.of(structure), min(setup.calibration_tokens, data.train_tokens)
    has_budget = bool(setup.quant and setup.quant.budget)
    held_out = data.held_out.tokens + data.validation.tokens + data.self_eval_rows * data.self_length
    models = 2 + (tokens > 0) + bool(setup.quant and job.training)  # that are measured
    passes: float = WRITING * (data.self_rows + data.self_eval_rows) * data.self_length + models * held_out
    passes += tokens * (CALIBRATING + BUDGETING * has_budget)
    passes += STEPPING * job.training.tokens(data) / world.size() if job.training else 0
    inputs = len(structure.blocks) * sizes.inputs * (tokens > 0)
    grams = 2 * tokens * len(structure.blocks) * sizes.squared_inputs * (1 + has_budget)
    return (
        2 * structure.parameters * passes * (1 / rate + HALF_RATE_WIDTH / sizes.width / fp32_rate)
        + (grams + SEARCH * structure.parameters * (tokens > 0)) / fp32_rate
        + SECONDS_AN_INPUT * inputs
    )


def _rate(context: DeviceContext, dtype: torch.dtype) -> float:
    """Operations a second. The matrices grow until a product takes long enough to time."""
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
