"""What the stages around training cost in memory, disk and time, from the model's shapes alone."""

import time
from dataclasses import dataclass

import torch

from hwqat.calibration.block_sequence import TOKENS_AT_ONCE
from hwqat.distributed import world
from hwqat.inference.model import frozen_dtype
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.memory.plan import MemoryPlan
from hwqat.models.prediction import LOGITS_AT_ONCE, MIN_TOKENS_AT_ONCE
from hwqat.models.structure import ModelStructure
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.pipeline.run import RunPlan
from hwqat.targets.registry import RUNTIMES
from hwqat.targets.saving import store_of
from hwqat.train.stored_teacher import bytes_a_token

HEAP_GAPS = 2  # on a CPU, the tensors that wait lie among those that pass, which takes so many times the room
LEAST_TIMED_PARAMETERS = 10**7  # below this, starting takes longer than working
# These were fitted to SmolLM2-135M on a CPU.
HALF_RATE_WIDTH = 250  # at this width, norms, attention and rounding take as long as fp32 products
WRITING, CALIBRATING, BUDGETING, STEPPING = 1.5, 5.5, 1, 3.5  # what a token costs, in forward passes
SEARCH = 10_000  # in operations a weight
SECONDS_AN_INPUT = 5e-5  # inputs are rounded one after the other, however fast the device is


@dataclass(frozen=True)
class BlockSizes:
    """Numbers of values, in the largest block unless it is said otherwise."""

    parameters: int
    matrix: int
    """In its largest linear layer."""
    widest: int
    """Of the inputs of a linear layer."""
    inputs: int
    """For one token, over all its linear layers."""
    squared_inputs: int
    outputs: int
    width: int
    """Of a hidden state."""
    vocabulary: int
    in_blocks: int
    """The parameters of all blocks together."""

    @classmethod
    def of(cls, structure: ModelStructure) -> "BlockSizes":
        def inside(block: str) -> list[str]:
            return [key for key in structure.keys if key.startswith(f"{block}.")]

        def count(keys: list[str]) -> int:
            return sum(structure.shapes[key].numel() for key in keys)

        keys = max(map(inside, structure.blocks), key=count, default=[])
        shapes = [
            structure.layout(key).features for key in keys if key.removesuffix(".weight") in structure.linear
        ]
        vocabulary, width = structure.shapes[f"{structure.embedding}.weight"]
        return cls(
            parameters=count(keys),
            matrix=max((out * inputs for out, inputs in shapes), default=0),
            widest=max((inputs for _, inputs in shapes), default=0),
            inputs=sum(inputs for _, inputs in shapes),
            squared_inputs=sum(inputs**2 for _, inputs in shapes),
            outputs=sum(out for out, _ in shapes),
            width=width,
            vocabulary=vocabulary,
            in_blocks=count(list(filter(structure.is_in_block, structure.keys))),
        )


def stage_bytes(setup: ModelSetup, memory: MemoryPlan, measures: bool) -> dict[str, float]:
    """Return the bytes on the device at the peak of each stage of a quantized run, but for training."""
    if setup.quant is None:
        return {}
    source, context, structure = setup.source, setup.context, setup.source.structure
    sizes, tokens, is_host = BlockSizes.of(structure), setup.calibration_tokens, context.device == HOST
    batch = min(tokens, TOKENS_AT_ONCE)
    head = sizes.vocabulary * sizes.width
    itemsize = context.dtype.itemsize
    logits = max(MIN_TOKENS_AT_ONCE * sizes.vocabulary, LOGITS_AT_ONCE)
    packed_head = head if setup.quant.assignment.of_role("embedding") else 0
    # A runtime's file is judged beside a model whose head is expanded to fp32, from two copies of its codes.
    stages: dict[str, float] = {"saving": max(4 * 4 * sizes.matrix, (4 + 2) * packed_head) if is_host else 0}
    if tokens:
        backward = max(4 * batch * (sizes.inputs + 3 * sizes.outputs), 4 * 5 * logits)
        held = 4 * len(structure.blocks) * (sizes.parameters + batch * (sizes.inputs + sizes.outputs))
        stages["measuring sensitivity"] = 4 * sizes.parameters + backward + held * memory.holds_blocks
        stages["measuring sensitivity"] += 0 if is_host else head * itemsize
        # Five hidden states wait, and each layer's input in the float model. Siblings share theirs.
        waiting = tokens * (5 * sizes.width * 4 + (sizes.inputs + sizes.widest) * itemsize)
        waiting *= 0 if memory.spills_activations else HEAP_GAPS if is_host else 1
        solver = 4 * (2 * sizes.widest**2 + 8 * sizes.matrix + 4 * batch * sizes.widest)
        stages["calibrating a block"] = 4 * sizes.parameters + waiting + solver
    if measures and not setup.sharding:
        dtype, loaded = frozen_dtype(source, context), sizes.parameters
        if not is_host:  # beside the model is the float model's head
            loaded += head + structure.parameters - sizes.in_blocks * memory.streams_blocks
        elif dtype != source.dtype and not memory.streams_blocks:
            loaded += structure.parameters
        passing = 4 * (6 * logits + TOKENS_AT_ONCE * sizes.outputs) + (itemsize + 2) * packed_head
        stages["measuring"] = dtype.itemsize * loaded + passing
    # Weights that are merged or expanded are held, in the float model and in the one that is calibrated.
    is_held = is_host and (source.adapter or source.assignment)
    unmapped = 2 * structure.parameters * source.dtype.itemsize if is_held else 0
    return {name: size + unmapped for name, size in stages.items()}


def disk_bytes(plan: RunPlan) -> float:
    """Return the least that the stages and the result take at once. Checkpoints are not counted."""
    setup, data, training, needed = plan.setup, plan.data, plan.training, 0.0
    if training and (count := training.config.train.teacher_top_k):
        needed += bytes_a_token(count) * min(training.tokens(data), data.train_tokens)
    if setup.quant:
        models = len(plan.stages) + (plan.config.target in RUNTIMES)
        needed += models * store_of(setup.source, setup.quant.assignment).size(setup.quant.assignment)
    if setup.calibration_tokens:
        needed += BlockSizes.of(setup.source.structure).in_blocks * setup.calibrated_dtype.itemsize
    return needed


def log_time(plan: RunPlan) -> None:
    """Write a rough time in the plan: a count of the run's arithmetic, over the rate of one timed product."""
    data, context, structure = plan.data, plan.setup.context, plan.setup.source.structure
    held_out = data.held_out.tokens + data.validation.tokens + data.self_eval_rows * data.self_length
    if not held_out or structure.parameters < LEAST_TIMED_PARAMETERS:
        return
    available = data.self_calibration_rows * data.self_length or data.train_tokens
    sizes, tokens = BlockSizes.of(structure), min(plan.setup.calibration_tokens, available)
    rate = _rate(context, context.dtype)
    fp32_rate = _rate(context, torch.float32)
    has_budget = bool(plan.budget)
    passes = (
        WRITING * sum(rows * length for rows, length in data.to_write) + (1 + len(plan.stages)) * held_out
    )
    passes += tokens * (CALIBRATING + BUDGETING * has_budget)
    passes += STEPPING * plan.training.tokens(data) / world.size() if plan.training else 0
    seconds = 2 * structure.parameters * passes * (1 / rate + HALF_RATE_WIDTH / sizes.width / fp32_rate)
    if tokens:
        grams = 2 * tokens * len(structure.blocks) * sizes.squared_inputs * (1 + has_budget)
        seconds += (grams + SEARCH * structure.parameters) / fp32_rate
        seconds += SECONDS_AN_INPUT * len(structure.blocks) * sizes.inputs
    amount = f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{max(2, seconds / 60):.0f} minutes"
    plan.log.decide("time", f"roughly {amount} in all")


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
