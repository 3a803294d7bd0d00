"""Measuring sensitivity on all batches, in the order that the memory plan has room for."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from hwqat.calibration.backward_pass import BatchPass
from hwqat.calibration.block_sequence import TOKENS_AT_ONCE, BlockSequence, Inputs
from hwqat.calibration.copies import int8_copy
from hwqat.calibration.sensitivity import NOT_FINITE, Sensitivity
from hwqat.distributed import collectives
from hwqat.errors import RunError
from hwqat.kernels.device import HOST
from hwqat.models.prediction import LanguageModel
from hwqat.models.structure import ModelStructure
from hwqat.terminal import progress

TOKENS_A_ROUND = 4096  # whose inputs to every block wait on the host, or in the spill, for the backward pass


def measure_sensitivity(blocks: BlockSequence, batches: Sequence[Inputs]) -> Sensitivity:
    """Return the sums of squared gradients over all batches. The ranks share the work."""
    context = blocks.model.context
    memory, device = context.memory, context.device
    size = tokens_in_a_graph(blocks.model.structure, device)
    batches = [part for inputs in batches for part in _split(inputs, size)]
    found = Sensitivity(sum(inputs["input_ids"].numel() for inputs in batches))
    rounds = list(_rounds(batches))
    if memory.graph_bytes and device == HOST:
        memory.release(keeps=False)  # what follows would not fit the gaps that earlier stages left
    held = {name: int8_copy(block, context) for name, block in blocks.blocks.items() if memory.graph_bytes}
    leads = rounds[:: collectives.size()]  # only the lead shows its progress
    steps = sum(map(len, leads)) if memory.graph_bytes else 2 * len(leads) * len(blocks.names)

    def measure_round(numbers: range) -> Sensitivity:
        own, noise = [batches[number] for number in numbers], torch.Generator().manual_seed(numbers.start)
        if memory.graph_bytes:
            return _batch_by_batch(blocks, own, held, noise, advance)
        return _block_by_block(blocks, own, noise, advance)

    with progress("Measuring sensitivity", steps) as advance:
        for part in collectives.shared(measure_round, rounds):
            found.extend(part)
    if not all(sums.isfinite().all() for sums in found.outputs.values()):
        raise RunError(NOT_FINITE)
    return found


def tokens_in_a_graph(structure: ModelStructure, device: torch.device) -> int:
    """Return the size of a batch here. A CPU is as fast on small ones, whose graph fits more often.

    On an accelerator, and for a narrow model, the fixed cost of each operator would outweigh that.
    """
    is_narrow = structure.shapes[f"{structure.embedding}.weight"][1] < 512
    return TOKENS_AT_ONCE // 4 if device == HOST and not is_narrow else TOKENS_AT_ONCE


def _batch_by_batch(
    blocks: BlockSequence,
    batches: Sequence[Inputs],
    held: Mapping[str, nn.Module],
    noise: torch.Generator,
    advance: Callable[[str], None],
) -> Sensitivity:
    """Return the batches' sums, with every block `held` on the device and one batch's graph at a time."""
    found, head = Sensitivity(0), _head_to_compute(blocks.model)
    for inputs in batches:
        batch = BatchPass(blocks, inputs, found)
        for name, block in held.items():
            batch.forward(name, block)
        batch.through_head(head, noise)
        for name in reversed(blocks.names):
            batch.backward(name, held[name])
        advance("")
    return found


def _block_by_block(
    blocks: BlockSequence, batches: Sequence[Inputs], noise: torch.Generator, advance: Callable[[str], None]
) -> Sensitivity:
    """Return the same sums, with one block on the device at a time."""
    memory, found = blocks.model.context.memory, Sensitivity(0)
    memory.release(keeps=False)  # the round's states take that room, in the spill
    passes = [BatchPass(blocks, inputs, found) for inputs in batches]
    for name in memory.each(blocks.names):
        block = int8_copy(blocks.blocks[name], blocks.model.context)
        for batch in passes:
            batch.forward(name, block)
        del block
        advance("")
    head = _head_to_compute(blocks.model)
    for batch in passes:
        memory.release(keeps=False)  # the gaps that logits leave would be this stage's peak
        batch.through_head(head, noise)
    del head
    for name in reversed(blocks.names):
        block = int8_copy(blocks.blocks[name], blocks.model.context)
        for batch in memory.each(passes):
            batch.backward(name, block)
        del block
        advance("")
    return found


def _head_to_compute(model: LanguageModel) -> Tensor:
    context = model.context
    weight: Tensor = model.module.get_submodule(model.structure.head).weight.detach()
    if context.device == HOST and weight.dtype != context.dtype:
        return context.memory.spill.copy(weight, context.dtype)
    return weight.to(context.device, context.dtype)


def _split(inputs: Inputs, tokens: int) -> list[Inputs]:
    """Return the batch in parts of whole rows, unless it has images."""
    if inputs.keys() != {"input_ids"}:
        return [inputs]
    ids = inputs["input_ids"]
    return [{"input_ids": some} for some in ids.split(max(1, tokens // ids.shape[1]))]


def _rounds(batches: Sequence[Inputs]) -> Iterator[range]:
    start = tokens = 0
    for end, inputs in enumerate(batches, 1):
        tokens += inputs["input_ids"].numel()
        if tokens >= TOKENS_A_ROUND or end == len(batches):
            yield range(start, end)
            start, tokens = end, 0
