"""Roughly how long a run takes, from the model's shapes and the device's measured speeds."""

from collections.abc import Mapping, Sequence

from hwqat.distributed import world
from hwqat.grids.schemes import grid_of
from hwqat.inference.answers import answer_length
from hwqat.pipeline.answering import ANSWERS, counts_endings
from hwqat.pipeline.run import RunPlan
from hwqat.plan_log import PlanLog
from hwqat.planning.speeds import Speeds
from hwqat.planning.stage_memory import BlockSizes
from hwqat.targets.probe import FAR_TOKENS
from hwqat.targets.registry import RUNTIMES

LEAST_TIMED_PARAMETERS = 10**7  # below this, starting takes longer than working
# How often a value passes through memory beside the products: each of a layer's inputs and outputs in a
# forward pass, a logit in a loss, and a weight as its model is saved and loaded or as a step updates it.
PASSES_AN_ACTIVATION, PASSES_A_LOGIT, PASSES_A_SAVE, PASSES_A_STEP = 4, 8, 80, 12
PROBE_PASSES = 8  # what an export's check costs: it makes three, without the fast kernels
ONCE = "writing", "weighing", "budgeting"  # the stages that serve all sizes
WRITING = 2  # what a written token costs, in forward passes: it reads the cache, and has few rows beside it


def estimate_seconds(plan: RunPlan) -> dict[str, float]:
    """Return the seconds of each stage. A tiny model gets no estimate."""
    data, parameters = plan.data, plan.setup.source.structure.parameters
    held_out = data.held_out.tokens + data.validation.tokens + data.self_eval_rows * data.self_length
    if not (held_out or calibration_tokens(plan)) or parameters < LEAST_TIMED_PARAMETERS:
        return {}
    return _stage_seconds(plan, held_out)


def log_time(sizes: Sequence[Mapping[str, float]], log: PlanLog) -> None:
    """Write in the plan how long it takes to make those sizes, given the seconds of each one's stages."""
    first, *others = sizes
    own = (seconds for one in others for stage, seconds in one.items() if stage not in ONCE)
    if seconds := sum(first.values()) + sum(own):
        minutes = (
            f"{seconds / 60:.0f} minutes" if seconds > 120 else f"{max(10, round(seconds, -1)):.0f} seconds"
        )
        log.decide("time", f"roughly {f'{seconds / 3600:.1f} hours' if seconds > 5400 else minutes} in all")


def _stage_seconds(plan: RunPlan, held_out: int) -> dict[str, float]:
    data, setup, structure = plan.data, plan.setup, plan.setup.source.structure
    sizes, speeds, tokens = BlockSizes.of(structure), Speeds(setup.context), calibration_tokens(plan)
    product, int8, value = speeds.product(), speeds.int8_product(), speeds.value()
    depth = len(structure.blocks)
    # The seconds of one token.
    between = PASSES_AN_ACTIVATION * value * depth * (sizes.inputs + sizes.outputs)
    blocks, int8_blocks = (sizes.in_blocks * each + between for each in (product, int8))
    head = sizes.vocabulary * (sizes.width * product + PASSES_A_LOGIT * value)
    answered = data.answer_rows * data.answer_length + (
        2 * ANSWERS * answer_length(setup.source) if counts_endings(plan) else 0
    )
    stages = {
        "writing": WRITING * sum(rows * length for rows, length in data.to_write) * (int8_blocks + head),
        "measuring": held_out * (blocks + head + len(plan.stages) * (blocks + 2 * head)),
        "answering": (WRITING * answered + (1 + len(plan.stages)) * data.questions.tokens) * (blocks + head),
        "saving": len(plan.stages) * PASSES_A_SAVE * value * structure.parameters,
        "training": 0.0,
    }
    if plan.config.target in RUNTIMES:
        stages["exporting"] = (
            PROBE_PASSES * FAR_TOKENS * blocks + PASSES_A_SAVE * value * structure.parameters
        )
    if plan.training:
        passes, steps = 3 + bool(plan.training.frozen), plan.training.steps - plan.training.done.step
        stages["training"] = passes * plan.training.tokens(data) * (blocks + head) / world.size()
        stages["training"] += steps * PASSES_A_STEP * value * structure.parameters / world.size()
    if tokens and setup.quant:
        # These count a usual block, with three inputs of the model's width and one wider.
        sums = 1.5 * depth * (sizes.widest**2 + 3 * sizes.width**2) * speeds.statistic()
        solved = sizes.widest**3 / 3 + 2 * sizes.widest * sizes.matrix + 2 * sizes.width * sizes.parameters
        factors = depth * solved * speeds.factoring()
        rounding = structure.parameters * speeds.rounding(grid_of(setup.quant.assignment.main))
        stages["weighing"] = tokens * ((2 if setup.context.memory.graph_bytes else 3) * int8_blocks + head)
        stages["calibrating"] = tokens * (2 * (blocks + between) + sums) + factors + rounding
        stages["budgeting"] = (tokens * (blocks + sums) / 4 + rounding) * bool(plan.budget)
    return stages


def calibration_tokens(plan: RunPlan) -> int:
    """Return how many tokens calibration reads. A run that has a checkpoint is past that."""
    data = plan.data
    available = data.own_calibration.tokens + data.self_calibration_rows * data.self_length
    return 0 if plan.resumed else min(plan.setup.calibration_tokens, available or data.train_tokens)
