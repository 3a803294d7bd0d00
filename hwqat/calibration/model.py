"""`quant.init=calibrated`: choosing every code and scale, with one block on the device at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hwqat.calibration.block import BlockInputs, calibrate_block, search_scales
from hwqat.calibration.block_sequence import Call
from hwqat.calibration.calibration_set import CalibrationSet
from hwqat.calibration.copies import cast_keeping_codes, fp32_copy
from hwqat.calibration.embeddings import ROUNDED_EMBEDDING, calibrate_embeddings, for_each_use
from hwqat.calibration.error_weights import ErrorWeights
from hwqat.calibration.experts import calibrate_experts
from hwqat.calibration.progress import BlockProgress
from hwqat.layers.weight_quantizer import quantizer_of, set_quantization
from hwqat.models.prepare import QuantPlan, prepare_model
from hwqat.output.report import Experts
from hwqat.output.stage_cache import StageCache, Tensors
from hwqat.terminal import progress, say

EXPERTS = "counts of experts"


@dataclass(frozen=True)
class CalibratedPart:
    """The embedding and the head, or one block."""

    tensors: Tensors
    """New values for a prepared model's parameters, which `load_calibration` takes."""
    experts: Experts


@torch.no_grad()
def calibrate(
    data: CalibrationSet, plan: QuantPlan, dtype: torch.dtype, cache: StageCache
) -> Iterator[CalibratedPart]:
    """Yield the calibrated parts, with their weights in `dtype`. The work is done on copies.

    The ranks share the work, and what the cache holds is not done again. The caller may write each part
    into the float model's own tensors, which are no longer read by then.
    """
    data = data.for_blocks()
    names, memory, calls = data.model.structure.blocks, data.model.context.memory, data.calls()
    embeddings = cache.tensors("embeddings", lambda: calibrate_embeddings(data, plan, dtype))
    rounded = embeddings.pop(ROUNDED_EMBEDDING, None)
    if not calls and (plan.assignment.with_input_scales or plan.assignment.kv_cache):
        say("Note: No block is run on the data, so the scales that are stored for activations stay at 1.")
    with ThreadPoolExecutor(1) as writer:
        kept = BlockProgress(cache.given(len(data.batches)), len(names), data.model.context, writer)
        finished, inputs = kept.finished()
        if finished:
            say(f"{len(finished)} of {len(names)} blocks are calibrated already")
        inputs = inputs or BlockInputs(data.first_inputs(), data.first_inputs(rounded))
        yield CalibratedPart(for_each_use(embeddings, data.model.structure), Experts())
        yield from map(_part, finished)
        with progress("Calibrating", len(names), len(finished)) as advance:
            for place in memory.each(range(len(finished), len(names))):
                tensors, inputs = _calibrate(
                    names[place], calls[place] if calls else (), inputs, data, plan, dtype
                )
                stored = kept.keep(place, tensors, inputs)
                del tensors
                yield from map(_part, stored)
                advance("")


def _part(tensors: Tensors) -> CalibratedPart:
    total, unreached = tensors.pop(EXPERTS).tolist()
    return CalibratedPart(tensors, Experts(total=total, unreached=unreached))


def _calibrate(
    name: str,
    calls: Sequence[Call],
    inputs: BlockInputs,
    data: CalibrationSet,
    plan: QuantPlan,
    dtype: torch.dtype,
) -> tuple[Tensors, BlockInputs]:
    """Return the tensors of the calibrated block, and the next block's inputs."""
    model, found, context = data.model.module, data.sensitivity, data.model.context
    block = fp32_copy(model.get_submodule(name), context.device)
    prepare_model(block, plan, context.kernels, prefix=f"{name}.")
    set_quantization(block, False)
    if calls:
        layers = {f"{inner}.weight": layer for inner, layer in block.named_modules(prefix=name)}
        known = layers.keys() & found.tokens
        weights = {
            layers[key]: ErrorWeights(found.tokens[key], found.outputs[key], found.attention_heads.get(key))
            for key in known
        }
        inputs, experts = calibrate_block(block, calls, inputs, weights, context, model.config.dtype)
    else:
        search_scales(block, context.solver)
        experts = calibrate_experts(block, lambda: None, context)
    counts = torch.tensor([experts.total, experts.unreached])
    return _parameters(block, name, model, dtype) | {EXPERTS: counts}, inputs


def _parameters(block: nn.Module, name: str, float_model: Any, dtype: torch.dtype) -> Tensors:
    """Return the block's parameters by their keys, with those that the float model has cast to `dtype`."""
    found = Tensors()
    originals = dict(float_model.get_submodule(name).named_parameters(name, remove_duplicate=False))
    for inner, module in block.named_modules(prefix=name):
        quantizer = quantizer_of(module)
        for attribute, value in module.named_parameters(recurse=False):
            own = originals.get(key := f"{inner}.{attribute}", value).dtype
            # Some families keep a few parameters in fp32, whatever the model's dtype.
            wanted = dtype if key in originals and own == float_model.config.dtype else own
            if quantizer and (kernels := quantizer.by_weight.get(attribute)):
                rows = kernels.layout.to_rows(value)
                rows = cast_keeping_codes(rows, wanted, kernels.grid, quantizer.params(attribute))
                found[key] = kernels.layout.from_rows(rows)
            else:
                found[key] = value.to(wanted)
    return found
