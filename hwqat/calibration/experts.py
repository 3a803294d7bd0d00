"""Rounding each expert of a mixture on the tokens that its router sends it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.calibration.gptq import InputStatistics, normalize_weights, round_layer
from hwqat.distributed import collectives
from hwqat.grids.tensors import QuantParams
from hwqat.kernels.device import DeviceContext
from hwqat.layers.qat_weights import weight_rounding
from hwqat.output.report import Experts

PRIOR_TOKENS = 16  # an expert may see a single token, which says next to nothing of its other inputs
Routed = tuple[Tensor, Tensor, Tensor]
"""The (tokens, width) inputs, and for each token its experts and their weights."""


def calibrate_experts(block: nn.Module, run: Callable[[], object], context: DeviceContext) -> Experts:
    """Round the block's stacks of experts, and count them. `run` takes the block through the data."""
    mixtures = [module for module in block.modules() if weight_rounding(module)]
    # Those with transformers' common interface say how their two products are joined.
    seen: dict[nn.Module, list[Routed]] = {one: [] for one in mixtures if hasattr(one, "has_gate")}

    def note(mixture: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x, chosen, weights = (*args, *kwargs.values())[:3]
        seen[mixture].append(
            (x.flatten(0, -2).to(context.dtype), chosen.flatten(0, -2), weights.flatten(0, -2))
        )

    with ExitStack() as hooks:
        for mixture in seen:
            hooks.enter_context(mixture.register_forward_pre_hook(note, with_kwargs=True))
        if seen:
            run()
    return sum((_round_mixture(one, seen.pop(one, []), context) for one in mixtures), Experts())


def _round_mixture(mixture: Any, batches: list[Routed], context: DeviceContext) -> Experts:
    rounding = mixture.weight_rounding
    stacks = {name: own.layout.matrix(getattr(mixture, name)) for name, own in rounding.by_weight.items()}
    total = len(next(iter(stacks.values())))
    if stacks.keys() != {"gate_up_proj" if getattr(mixture, "has_gate", True) else "up_proj", "down_proj"}:
        batches = []
    work, unreached = partial(_round_expert, mixture, stacks, batches, context), 0
    for expert, (made, tokens) in enumerate(collectives.shared(work, range(total))):
        unreached += not tokens
        for name, (weight, params) in made.items():
            stacks[name][expert] = weight
            rounding.set_params(name, params, slice(expert * len(weight), (expert + 1) * len(weight)))
    rounding.enabled = True
    return Experts(total=total, unreached=unreached)


def _round_expert(
    mixture: Any, stacks: dict[str, Tensor], batches: list[Routed], context: DeviceContext, expert: int
) -> tuple[dict[str, tuple[Tensor, QuantParams]], int]:
    """Return the expert's matrices as `round_layer` gives them, and how many tokens it saw."""
    rounding = mixture.weight_rounding

    def rounded(name: str, statistics: InputStatistics | None) -> tuple[Tensor, QuantParams]:
        grid = rounding.by_weight[name].grid
        return round_layer(stacks[name][expert].contiguous(), statistics, grid, not rounding.positive_scales)

    places = [torch.where(chosen == expert) for _, chosen, _ in batches]
    if not (tokens := sum(len(rows) for rows, _ in places)):
        return {name: rounded(name, None) for name in stacks}, 0
    x = torch.cat([inputs[rows] for (inputs, _, _), (rows, _) in zip(batches, places, strict=True)]).float()
    shares = torch.cat([weights[at] for (_, _, weights), at in zip(batches, places, strict=True)])
    (first,) = stacks.keys() - {"down_proj"}

    def statistics(inputs: Tensor, float_inputs: Tensor | None = None) -> InputStatistics:
        sums = InputStatistics(inputs.shape[1], context, PRIOR_TOKENS)
        sums.add(inputs, float_inputs, normalize_weights(shares.float().square()))
        return sums

    def activated(matrix: Tensor) -> Tensor:
        z = x @ matrix.T + (getattr(mixture, f"{first}_bias")[expert] if mixture.has_bias else 0)
        inner: Tensor = mixture._apply_gate(z) if mixture.has_gate else mixture.act_fn(z)
        return inner.to(context.dtype)

    made = {first: rounded(first, statistics(x))}
    values = rounding.by_weight[first].grid.encode(*made[first]).dequantize(torch.float32)
    made["down_proj"] = rounded("down_proj", statistics(activated(values), activated(stacks[first][expert])))
    return made, tokens
