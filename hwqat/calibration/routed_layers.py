"""Rounding the linear layers that only some tokens reach, such as experts that are modules of their own."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from hwqat.calibration.activation_scales import agreed, input_scale, set_input_scale
from hwqat.calibration.damping import strength_for
from hwqat.calibration.experts import PRIOR_TOKENS
from hwqat.calibration.gptq import Rounded
from hwqat.calibration.linear import round_together, switch_on
from hwqat.calibration.statistics import LayerStatistics
from hwqat.distributed import collectives
from hwqat.kernels.device import DeviceContext
from hwqat.layers.dense import rows
from hwqat.layers.qat_linear import QatLinear
from hwqat.output.report import Experts

EXPERT = re.compile(r".*experts\.(expert_)?\d+(?=\.|$)")


def expert_layers(block: nn.Module) -> dict[QatLinear, str]:
    """Return each layer that is part of an expert, with that expert's name."""
    found = ((one, EXPERT.match(name)) for name, one in block.named_modules() if isinstance(one, QatLinear))
    return {layer: expert[0] for layer, expert in found if expert}


def calibrate_routed_layers(block: nn.Module, run: Callable[[], object], context: DeviceContext) -> Experts:
    """Round each layer that is still in float on whatever tokens reach it, and count the experts.

    `run` takes the block through the data.
    """
    experts = expert_layers(block)
    layers = [one for one in block.modules() if isinstance(one, QatLinear) and not one.enabled]
    seen = {layer: context.memory.activations() for layer in layers}

    def note(layer: Any, args: tuple[Any, ...]) -> None:
        if args and args[0].numel():
            seen[layer].append(rows(args[0]).to(context.dtype))

    def gather(layer: QatLinear, matrices: Tensor) -> LayerStatistics:
        sums = LayerStatistics(matrices, context, PRIOR_TOKENS, strength_for(layer.kernels.grid))
        for x in seen[layer]:
            sums.add(layer.round_input(x), x)
        return sums

    def rounded(layer: QatLinear) -> Rounded:
        return round_together([layer], partial(gather, layer), {}, context.solver)[0]

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        if layers:
            run()
    reached = [layer for layer in layers if len(seen[layer])]
    if storing := [layer for layer in reached if layer.kernels.grid.stores_input_scale]:
        scales = agreed(lambda: [input_scale(layer.kernels, seen[layer]) for layer in storing])
        for layer, scale in zip(storing, scales, strict=True):
            set_input_scale(layer, scale)
    for layer, result in zip(reached, collectives.shared(rounded, reached), strict=True):
        switch_on(layer, result)
    unreached = {name for layer, name in experts.items() if not layer.enabled}
    return Experts(total=len(set(experts.values())), unreached=len(unreached))
