"""Rounding each expert of a mixture on the tokens that its router sends it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.calibration.error_weights import normalize_weights
from hwqat.calibration.gptq import Rounded, round_alone, round_rows
from hwqat.calibration.statistics import LayerStatistics
from hwqat.distributed import collectives
from hwqat.grids.grid import Grid
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.layers.qat_weights import weight_rounding
from hwqat.output.report import Experts

PRIOR_TOKENS = 16  # an expert may see a single token, which says next to nothing of its other inputs
ON_A_CPU, ON_A_DEVICE = 1 << 23, 1 << 27  # the weights and sums of the experts that are solved together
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


@dataclass(frozen=True)
class _Routes:
    """The tokens that reach each expert."""

    inputs: Tensor
    tokens: list[Tensor]
    """For each expert, its rows of `inputs`."""
    weights: list[Tensor]
    """For each expert, how much an error counts at each of its tokens."""

    @classmethod
    def of(cls, batches: list[Routed], experts: int) -> "_Routes":
        inputs, chosen, shares = map(torch.cat, zip(*batches, strict=True))
        numbers, order = chosen.to(HOST).flatten().long().sort(stable=True)
        bounds = torch.searchsorted(numbers, torch.arange(experts + 1)).tolist()
        order, counts = order[bounds[0] : bounds[-1]], torch.tensor(bounds).diff().tolist()
        squares = shares.to(HOST).flatten()[order].float().square().split(counts)
        weights = torch.cat([normalize_weights(own) for own in squares]).to(inputs.device)
        tokens = (order // chosen.shape[1]).to(inputs.device)
        return cls(inputs, list(tokens.split(counts)), list(weights.split(counts)))


def _round_mixture(mixture: Any, batches: list[Routed], context: DeviceContext) -> Experts:
    rounding = mixture.weight_rounding
    stacks = {name: own.layout.matrix(getattr(mixture, name)) for name, own in rounding.by_weight.items()}
    total = len(next(iter(stacks.values())))
    names = {"gate_up_proj" if getattr(mixture, "has_gate", True) else "up_proj", "down_proj"}
    routes = _Routes.of(batches, total) if batches and stacks.keys() == names else None
    batches.clear()
    count = experts_at_once([stack.shape for stack in stacks.values()], context.device)
    parts = [slice(start, min(total, start + count)) for start in range(0, total, count)]
    work = partial(_round_experts, mixture, stacks, routes, context)
    for part, made in zip(parts, collectives.shared(work, parts), strict=True):
        for name, (weight, params) in made.items():
            height = stacks[name].shape[1]
            stacks[name][part] = weight.unflatten(0, (-1, height))
            rounding.set_params(name, params, slice(part.start * height, part.stop * height))
    rounding.enabled = True
    return Experts(total=total, unreached=sum(not len(own) for own in routes.tokens) if routes else total)


def experts_at_once(stacks: Sequence[Sequence[int]], device: torch.device) -> int:
    """Return how many experts of (experts, out, in) stacks are solved together: at most an eighth of many."""
    each = max((height + width) * width for _, height, width in stacks)
    most = (ON_A_CPU if device == HOST else ON_A_DEVICE) // each
    return max(1, min(most, max(8, stacks[0][0] // 8)))


def _round_experts(
    mixture: Any, stacks: dict[str, Tensor], routes: _Routes | None, context: DeviceContext, part: slice
) -> dict[str, Rounded]:
    """Return those experts' matrices, below each other."""
    rounding, solver = mixture.weight_rounding, context.solver
    grids, signed = {name: own.grid for name, own in rounding.by_weight.items()}, not rounding.positive_scales
    if routes is None:
        rows = {name: stack[part].flatten(0, 1) for name, stack in stacks.items()}
        return {
            name: round_alone(own, torch.ones_like(own[0]), grids[name], signed, solver)
            for name, own in rows.items()
        }
    (first,) = stacks.keys() - {"down_proj"}
    reached = [expert for expert in range(part.start, part.stop) if len(routes.tokens[expert])]

    def activated(x: Tensor, matrix: Tensor, expert: int) -> Tensor:
        z = context.matmul(x, matrix.to(x.dtype).T)
        z = z + getattr(mixture, f"{first}_bias")[expert] if mixture.has_bias else z
        inner: Tensor = mixture._apply_gate(z) if mixture.has_gate else mixture.act_fn(z)
        return inner

    def solved(sums: LayerStatistics, grid: Grid) -> Rounded:
        return round_rows(*sums.solve(grid.rounded_together), grid, signed, solver)

    sums = LayerStatistics(stacks[first][part], context, PRIOR_TOKENS)
    for expert in reached:
        sums.add(routes.inputs[routes.tokens[expert]], None, routes.weights[expert], expert - part.start)
    made = {first: solved(sums, grids[first])}
    values = grids[first].encode(*made[first]).dequantize(context.dtype).view(stacks[first][part].shape)
    sums = LayerStatistics(stacks["down_proj"][part], context, PRIOR_TOKENS)
    for expert in reached:
        x, place = routes.inputs[routes.tokens[expert]], expert - part.start
        inner = activated(x, values[place], expert), activated(x, stacks[first][expert], expert)
        sums.add(*inner, routes.weights[expert], place)
    return made | {"down_proj": solved(sums, grids["down_proj"])}
