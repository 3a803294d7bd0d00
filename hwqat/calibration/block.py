"""Calibrating one block: smoothing it, then rounding its layers in the order in which they run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.calibration.block_sequence import Call
from hwqat.calibration.copies import with_kernels
from hwqat.calibration.error_weights import ErrorWeights
from hwqat.calibration.experts import calibrate_experts
from hwqat.calibration.gptq import InputStatistics, round_layer
from hwqat.calibration.passes import Passes, Reached
from hwqat.calibration.smoothing import fold, smoothing_factors
from hwqat.distributed import collectives
from hwqat.grids.tensors import QuantParams
from hwqat.kernels.device import DeviceContext
from hwqat.layers.dense import rows
from hwqat.layers.qat_linear import QatLinear
from hwqat.memory.spill import ActivationStore
from hwqat.output.report import Experts


@dataclass
class _Siblings:
    """Layers that read the same tensor, such as the query, key and value projections."""

    layers: list[QatLinear]
    earlier: list[nn.Module]
    float_inputs: ActivationStore

    def keep(self, x: Tensor, dtype: torch.dtype) -> None:
        self.float_inputs.append(rows(x).to(dtype))


@torch.no_grad()
def calibrate_block(
    block: nn.Module,
    probe: Call,
    calls: Sequence[Call],
    exact: ActivationStore,
    drifted: ActivationStore,
    guides: Mapping[nn.Module, ErrorWeights],
    context: DeviceContext,
    stored: torch.dtype,
) -> tuple[ActivationStore, ActivationStore, Experts]:
    """Fill the fits of the fp32 block's QAT layers, which start switched off, and change its weights.

    `exact` are the inputs of its `calls` in the float model, and `drifted` those that the blocks quantized so
    far give in their place. Returns its outputs in both. `probe` is a call with a few tokens.
    """

    def given(states: ActivationStore) -> Iterator[Call]:
        return (call.given(hidden, context.device) for call, hidden in zip(calls, states, strict=True))

    groups, fast = _find_siblings(block, probe, exact), with_kernels(block, context)
    guides = {
        one: guides.get(one) or ErrorWeights.even(one.out_features) for own in groups for one in own.layers
    }
    with ExitStack() as hooks, context.autocast():
        for siblings in groups:
            hooks.enter_context(_watching(siblings.layers[0], partial(siblings.keep, dtype=context.dtype)))
        outputs = exact.like(call.run(fast) for call in given(exact))
    # A layer that some batches pass by, or call twice, cannot be followed token by token.
    groups = [siblings for siblings in groups if len(siblings.float_inputs) == len(exact)]

    with _in_fp32(block):
        for siblings in reversed(groups):
            layers, inputs = siblings.layers, siblings.float_inputs
            context.backend.release_memory()
            if (factors := smoothing_factors(inputs, {one: guides[one] for one in layers}, context)) is None:
                continue
            applied = fold(factors, layers, siblings.earlier, partial(probe.effects, block), stored)
            if applied is not None:
                siblings.float_inputs = inputs.like((x / applied).to(x.dtype) for x in inputs)

    passes = Passes(fast, partial(given, drifted), drifted, context)
    for siblings in groups:
        _round_siblings(siblings, passes, guides, context)
    search_scales(block)
    experts = calibrate_experts(block, passes.run, context)
    context.backend.release_memory()
    return outputs, passes.run(), experts


def search_scales(block: nn.Module) -> None:
    """For the layers that are not yet rounded, whose inputs are unknown: all that the weights alone allow."""
    for layer in block.modules():
        if isinstance(layer, QatLinear) and not layer.enabled:
            _switch_on(layer, *_rounded(layer, None, None))


def _round_siblings(
    siblings: _Siblings, passes: Passes, guides: Mapping[nn.Module, ErrorWeights], context: DeviceContext
) -> None:
    floats, seen = siblings.float_inputs, siblings.float_inputs.like()

    def stop(x: Tensor) -> None:
        seen.append(rows(x))
        raise Reached

    with _watching(siblings.layers[0], stop):
        passes.run()
    inputs = seen if seen.lengths == floats.lengths else floats

    def statistics(layer: QatLinear) -> InputStatistics:
        context.backend.release_memory()
        sums, rounded = InputStatistics(layer.in_features, context), map(layer.kernels.round_input, inputs)
        for batch in zip(rounded, floats, guides[layer].token_weights(inputs.lengths), strict=True):
            sums.add(*batch)
        context.backend.release_memory()
        return sums

    def rounded(layer: QatLinear) -> tuple[Tensor, QuantParams]:
        return _rounded(layer, statistics, guides[layer].outputs)

    results = collectives.shared(rounded, siblings.layers)
    for layer in siblings.layers:
        _switch_on(layer, *next(results))
    floats.stored.clear()


def _rounded(
    layer: QatLinear, statistics: Callable[[QatLinear], InputStatistics] | None, outputs: Tensor | None
) -> tuple[Tensor, QuantParams]:
    kernels, signed = layer.kernels, not layer.positive_scales
    return round_layer(  # which frees the statistics early, if nothing else holds them
        layer.matrix,
        statistics(layer) if statistics else None,
        kernels.grid,
        signed,
        kernels.transposed,
        outputs,
    )


def _switch_on(layer: QatLinear, weight: Tensor, fit: QuantParams) -> None:
    layer.weight.copy_(layer.turn(weight))
    layer.set_fit(fit)
    layer.enabled = True


def _find_siblings(block: nn.Module, probe: Call, shelf: ActivationStore) -> list[_Siblings]:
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
            groups.setdefault(id(x), _Siblings([], earlier, shelf.like())).layers.append(module)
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
    """For comparisons that the noise of bf16, or of TF32, would drown."""
    kernels = {layer: layer.kernels for layer in block.modules() if isinstance(layer, QatLinear)}
    for layer, own in kernels.items():
        layer.kernels = replace(own, dtype=torch.float32, matmul=torch.mm)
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
            layer.kernels = own
