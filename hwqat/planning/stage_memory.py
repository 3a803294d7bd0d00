"""The memory that the stages around training need, from the model's shapes alone."""

from dataclasses import dataclass

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from hwqat.calibration.block_sequence import TOKENS_AT_ONCE
from hwqat.calibration.calibration_set import tokens_at_once
from hwqat.calibration.measuring_sensitivity import tokens_in_a_graph
from hwqat.inference.model import frozen_dtype
from hwqat.kernels.device import HOST
from hwqat.memory.plan import MemoryPlan
from hwqat.models.prediction import LOGITS_AT_ONCE, MIN_TOKENS_AT_ONCE
from hwqat.models.structure import ModelStructure
from hwqat.pipeline.model_setup import ModelSetup

HEAP_GAPS = 2  # on a CPU, the tensors that wait lie among those that pass, which takes so many times the room
PACKED_TWICE = 2.25  # bytes for a weight and its transpose in int8, with their scales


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
    stack: int
    """In the largest stack of experts."""
    experts: int
    """In all stacks together."""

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
            stack=max((count([key]) for key in structure.experts), default=0),
            experts=count(list(structure.experts)),
        )


def stage_bytes(setup: ModelSetup, memory: MemoryPlan, measures: bool) -> dict[str, float]:
    """Return the bytes in the device's memory at the peak of each stage, but for training."""
    source, context, structure = setup.source, setup.context, setup.source.structure
    sizes, tokens, is_host = BlockSizes.of(structure), setup.calibration_tokens, context.device == HOST
    batch = min(tokens, tokens_in_a_graph(structure, context.device))
    head = sizes.vocabulary * sizes.width
    itemsize = context.dtype.itemsize
    logits = max(MIN_TOKENS_AT_ONCE * sizes.vocabulary, LOGITS_AT_ONCE)
    stages: dict[str, float] = {"saving": 0}
    if tokens:
        block = 4 * (sizes.parameters + 3 * sizes.stack)  # a stack's gradient or rounded copy is made whole
        backward = max(4 * batch * (sizes.inputs + 3 * sizes.outputs), 4 * 5 * logits)
        weights = (PACKED_TWICE if context.kernels.int8_linear else 4) * (sizes.in_blocks - sizes.experts)
        held = weights + 4 * sizes.experts + memory.graph_bytes * (HEAP_GAPS if is_host else 1)
        stages["measuring sensitivity"] = block + backward + held * bool(memory.graph_bytes)
        stages["measuring sensitivity"] += 0 if is_host else head * itemsize
        # Eight hidden states wait, and each layer's input in the float model. Siblings share theirs.
        waiting = tokens * (8 * sizes.width * 4 + (sizes.inputs + sizes.widest) * itemsize)
        waiting *= 0 if memory.spills_activations else HEAP_GAPS if is_host else 1
        passing = 4 * min(tokens, tokens_at_once(context.device)) * sizes.widest
        solver = 4 * (2 * sizes.widest**2 + 8 * sizes.matrix + passing)
        stages["calibrating a block"] = block + waiting + solver
    if measures and not setup.sharding:
        dtype, loaded = frozen_dtype(source, context), sizes.parameters
        if not is_host:  # beside the model is the float model's head
            loaded += head + structure.parameters - sizes.in_blocks * memory.streams_blocks
        elif dtype != source.dtype and not memory.streams_blocks:
            loaded += structure.parameters
        passing = 4 * (6 * logits + TOKENS_AT_ONCE * sizes.outputs) + (itemsize + 2) * _packed_head(setup)
        stages["measuring"] = dtype.itemsize * loaded + passing
    if not context.backend.shares_host_memory:
        return stages
    on_host = host_bytes(setup)
    return {name: size + on_host.get(name, held_bytes(setup)) for name, size in stages.items()}


def graph_bytes(setup: ModelSetup) -> int:
    """Return the size of a calibration batch's graph through all blocks, if they are of the usual kind."""
    structure, context = setup.source.structure, setup.context
    sizes = BlockSizes.of(structure)
    batch = min(setup.calibration_tokens, tokens_in_a_graph(structure, context.device))
    return context.dtype.itemsize * len(structure.blocks) * batch * (sizes.inputs + sizes.outputs)


def host_bytes(setup: ModelSetup) -> dict[str, float]:
    """Return the bytes on the host while a model is saved and measured, whichever device computes."""
    source, sizes, held = setup.source, BlockSizes.of(setup.source.structure), held_bytes(setup)
    # A runtime's file is judged beside a model whose head is expanded to fp32, from two copies of its codes.
    passing = max(4 * 4 * sizes.matrix, 4 * 2 * sizes.stack, (4 + 2) * _packed_head(setup))
    # A saved model's experts are read back as floats, and those that were quantized may be widened besides.
    experts = sizes.experts if setup.quant else _converted(setup)
    stored, dtype = experts * source.dtype.itemsize, frozen_dtype(source, setup.context)
    widened = experts * dtype.itemsize if setup.quant and dtype != source.dtype else 0
    return {"saving": held + stored + passing, "measuring": held + stored + widened}


def held_bytes(setup: ModelSetup) -> float:
    """Return the bytes of the source's weights that cannot be mapped from their files."""
    source, parameters = setup.source, setup.source.structure.parameters
    if source.adapter or source.assignment or source.foreign_method:
        # They are merged or expanded, in the float model and in any that is calibrated.
        return (2 if setup.quant else 1) * parameters * source.dtype.itemsize
    return _converted(setup) * source.dtype.itemsize


def loading_bytes(setup: ModelSetup) -> float:
    """Return the bytes of the copy that the host makes of a model, on its way to the device."""
    source = setup.source
    is_copied = setup.dtype != source.dtype and (source.adapter or setup.dtype.itemsize < 4)
    return source.structure.parameters * setup.dtype.itemsize if is_copied and not setup.sharding else 0


def _converted(setup: ModelSetup) -> int:
    """Return how many weights of experts transformers joins into stacks as it loads them."""
    structure = setup.source.structure
    steps = get_model_conversion_mapping(setup.source.outline) if structure.experts else []
    joins = any(isinstance(step, WeightConverter) for step in steps)
    return BlockSizes.of(structure).experts if joins else 0


def _packed_head(setup: ModelSetup) -> int:
    is_packed, structure = setup.quant and setup.quant.assignment.of_role("embedding"), setup.source.structure
    return structure.shapes[f"{structure.embedding}.weight"].numel() if is_packed else 0
