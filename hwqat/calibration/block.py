"""Calibrating one block: smoothing it, then rounding its layers in the order in which they run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.calibration.activation_scales import agreed, calibrate_cache, input_scale, set_input_scale
from hwqat.calibration.block_sequence import PROBE_TOKENS, Call
from hwqat.calibration.copies import with_kernels
from hwqat.calibration.damping import strength_for
from hwqat.calibration.error_weights import ErrorWeights, joint_token_weights
from hwqat.calibration.experts import calibrate_experts
from hwqat.calibration.gptq import Rounded
from hwqat.calibration.linear import round_by_weights, round_together, switch_on
from hwqat.calibration.passes import Passes, Reached
from hwqat.calibration.residual_stream import ResidualStream
from hwqat.calibration.routed_layers import calibrate_routed_layers, expert_layers
from hwqat.calibration.smoothing import fold, smoothing_factors
from hwqat.calibration.statistics import LayerStatistics
from hwqat.distributed import collectives
from hwqat.kernels.device import DeviceContext
from hwqat.kernels.solver import Solver
from hwqat.layers.cache_rounding import cache_roundings
from hwqat.layers.dense import rows
from hwqat.layers.qat_linear import QatLinear
from hwqat.memory.activation_store import ActivationStore
from hwqat.output.report import Experts


@dataclass(frozen=True)
class BlockInputs:
    """The hidden states that enter a block, one for each batch."""

    float_inputs: ActivationStore
    """As the float model has them."""
    quantized_inputs: ActivationStore
    """As the blocks that are already quantized give them."""


@dataclass
class _Siblings:
    """Layers that read the same tensor, such as the query, key and value projections."""

    layers: list[QatLinear]
    earlier: list[nn.Module]
    float_inputs: ActivationStore
    factors: Tensor | None = None
    """What smoothing has since divided those inputs by."""

    def keep(self, x: Tensor, dtype: torch.dtype) -> None:
        self.float_inputs.append(rows(x).to(dtype))


@torch.no_grad()
def calibrate_block(
    block: nn.Module,
    calls: Sequence[Call],
    inputs: BlockInputs,
    known: Mapping[nn.Module, ErrorWeights],
    context: DeviceContext,
    stored: torch.dtype,
) -> tuple[BlockInputs, Experts]:
    """Smooth and round a prepared fp32 block whose rounding is off, and return the next block's inputs.

    The first of the `calls` is for a probe of a few tokens. `stored` is the dtype that the model is saved in.
    """

    def given(states: ActivationStore) -> Iterator[Call]:
        return (call.given(hidden, context.device) for call, hidden in zip(calls[1:], states, strict=True))

    memory, count = context.memory, len(inputs.float_inputs)
    probe = calls[0].given(inputs.float_inputs.stored[0][:1, :PROBE_TOKENS], context.device)
    groups, fast = _find_siblings(block, probe, context), with_kernels(block, context)
    layers = [layer for siblings in groups for layer in siblings.layers]
    weights: dict[nn.Module, ErrorWeights] = {
        layer: known.get(layer) or ErrorWeights.even(layer.out_features) for layer in layers
    }
    passes = Passes(fast, partial(given, inputs.quantized_inputs), count, context)
    passes.find_last_layers(probe)
    with _in_fp32(block):
        writers = passes.stream_writers(block, probe)
    writers = [layer for layer in layers if layer in writers]  # in the order in which they run
    stream = ResidualStream(writers, inputs.float_inputs, inputs.quantized_inputs, memory)
    with ExitStack() as hooks, stream.recording(), context.autocast():
        for siblings in groups:
            hooks.enter_context(_watching(siblings.layers[0], partial(siblings.keep, dtype=context.dtype)))
        float_outputs = memory.activations(call.run(fast) for call in given(inputs.float_inputs))
    # A layer that some batches pass by, or call twice, cannot be followed token by token.
    # Nor can an expert, whose tokens change as the layers before its router are rounded.
    routed = set(expert_layers(block))
    groups = [one for one in groups if len(one.float_inputs) == count and routed.isdisjoint(one.layers)]

    with _in_fp32(block):
        for siblings in memory.each(reversed(groups)):
            readers, floats = {layer: weights[layer] for layer in siblings.layers}, siblings.float_inputs
            if (factors := smoothing_factors(floats, readers, context)) is None:
                continue
            effects = partial(probe.effects, block)
            if folded := fold(factors, siblings.layers, siblings.earlier, effects, stored):
                producer, siblings.factors = folded
                if producer in weights:
                    weights[producer] = weights[producer].with_outputs_divided(siblings.factors)

    for attention, rounding in cache_roundings(fast).items():
        with context.autocast():
            calibrate_cache(fast, attention, rounding, given(inputs.quantized_inputs))
    for siblings in memory.each(groups):
        _round_siblings(siblings, passes, stream, weights, context)
    del stream
    experts = calibrate_routed_layers(block, passes.run, context)
    search_scales(block, context.solver)
    experts += calibrate_experts(block, passes.run, context)
    return BlockInputs(float_outputs, passes.run()), experts


def search_scales(block: nn.Module, solver: Solver) -> None:
    """Round the layers whose inputs are unknown, with scales searched by their weights alone."""
    for layer in block.modules():
        if isinstance(layer, QatLinear) and not layer.enabled:
            switch_on(layer, round_by_weights(layer, solver))


def _round_siblings(
    siblings: _Siblings,
    passes: Passes,
    stream: ResidualStream,
    weights: Mapping[nn.Module, ErrorWeights],
    context: DeviceContext,
) -> None:
    floats, seen = siblings.float_inputs, context.memory.activations()

    def stop(x: Tensor) -> None:
        seen.append(x)
        raise Reached

    with _watching(siblings.layers[0], stop):
        passes.run()
    is_followed = [x.shape[:-1].numel() for x in seen.stored] == floats.lengths
    first, lengths = siblings.layers[0], floats.lengths
    writes_stream = is_followed and siblings.layers == [first] and first in stream.writers

    if storing := [layer for layer in siblings.layers if layer.kernels.grid.stores_input_scale]:
        scale = agreed(lambda: input_scale(storing[0].kernels, seen))
        for layer in storing:
            set_input_scale(layer, scale)

    def gather(layers: list[QatLinear], matrices: Tensor) -> LayerStatistics:
        sums = LayerStatistics(matrices, context, strength=strength_for(layers[0].kernels.grid))
        tokens = joint_token_weights([weights[layer] for layer in layers], lengths)
        gaps = stream.gaps()
        for x, f, own in zip(seen if is_followed else floats, floats, tokens, strict=True):
            f = f if siblings.factors is None else f / siblings.factors
            x = layers[0].round_input(rows(x) if is_followed else f)
            if writes_stream:
                sums.add_with_gaps(x, f, next(gaps), own)
            else:
                sums.add(x, f, own)
        return sums

    def rounded(layers: list[QatLinear]) -> list[Rounded]:
        return round_together(layers, partial(gather, layers), weights, context.solver)

    alike = [list(same) for _, same in groupby(siblings.layers, lambda layer: layer.kernels.activations)]
    for layers, results in zip(alike, collectives.shared(rounded, alike), strict=True):
        for layer, result in zip(layers, results, strict=True):
            switch_on(layer, result)
    floats.stored.clear()
    for layer in siblings.layers:
        outputs = passes.finish(layer, seen)
        if writes_stream:
            stream.advance(layer, outputs)


def _find_siblings(block: nn.Module, probe: Call, context: DeviceContext) -> list[_Siblings]:
    ran: list[tuple[nn.Module, Tensor]] = []

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        ran.extend((module, x) for x in args[:1])

    with ExitStack() as hooks, _in_fp32(block):
        for module in block.modules():
            if "weight" in dict(module.named_parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(note))
        probe.run(block)
    groups: dict[int, _Siblings] = {}
    for index, (module, x) in enumerate(ran):
        if isinstance(module, QatLinear):
            earlier = [one for one, _ in ran[:index]]
            groups.setdefault(id(x), _Siblings([], earlier, context.memory.activations())).layers.append(
                module
            )
    return list(groups.values())


@contextmanager
def _watching(module: nn.Module, see: Callable[[Tensor], object]) -> Iterator[None]:
    def hook(_: nn.Module, args: tuple[Any, ...]) -> None:
        if args:
            see(args[0])

    with module.register_forward_pre_hook(hook):
        yield


@contextmanager
def _in_fp32(block: nn.Module) -> Iterator[None]:
    """Make the block compute in true fp32, for comparisons that the noise of bf16 or TF32 would drown."""
    kernels = {layer: layer.kernels for layer in block.modules() if isinstance(layer, QatLinear)}
    for layer, own in kernels.items():
        layer.by_weight["weight"] = replace(own, dtype=torch.float32, matmul=torch.mm)
    # The older switch, set_float32_matmul_precision, cannot be read once a program has used this one.
    switches: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    precisions = [(one, one.fp32_precision) for one in switches if one.fp32_precision not in ("ieee", "none")]
    try:
        for switch, _ in precisions:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, precision in precisions:
            switch.fp32_precision = precision
        for layer, own in kernels.items():
            layer.by_weight["weight"] = own
