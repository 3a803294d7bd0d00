"""Rounding each expert of a mixture on the tokens that its router sends it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.calibration.activation_scales import agreed, input_scale, set_input_scale
from hwqat.calibration.damping import strength_for
from hwqat.calibration.error_weights import normalize_weights
from hwqat.calibration.gptq import Rounded, round_alone, round_rows
from hwqat.calibration.statistics import LayerStatistics
from hwqat.distributed import collectives
from hwqat.grids.grid import Grid
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.kernels.layer_kernels import LayerKernels
from hwqat.layers.expert_inputs import LAST, activated, first_matrix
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
    names = {first_matrix(mixture), LAST}
    routes = _Routes.of(batches, total) if batches and stacks.keys() == names else None
    batches.clear()
    if routes and rounding.by_weight[LAST].grid.stores_input_scale:
        for name, scale in agreed(partial(_input_scales, mixture, stacks, routes, context)).items():
            set_input_scale(rounding, scale, name)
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


def _input_scales(
    mixture: Any, stacks: dict[str, Tensor], routes: _Routes, context: DeviceContext
) -> dict[str, Tensor | None]:
    """Return one scale for the inputs of each stack, since some of vLLM's kernels give all experts one."""
    first, kernels = first_matrix(mixture), mixture.weight_rounding.by_weight
    inner = (
        _inner(mixture, routes.inputs[tokens], stacks[first][expert], expert, context)
        for expert, tokens in enumerate(routes.tokens)
        if len(tokens)
    )
    return {first: input_scale(kernels[first], [routes.inputs]), LAST: input_scale(kernels[LAST], inner)}


def _inner(mixture: Any, x: Tensor, matrix: Tensor, expert: int, context: DeviceContext) -> Tensor:
    """Return the input of an expert's last product, given the matrix of its first."""
    z = context.matmul(x, matrix.to(x.dtype).T)
    z = z + getattr(mixture, f"{first_matrix(mixture)}_bias")[expert] if mixture.has_bias else z
    return activated(mixture, z)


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
    first = first_matrix(mixture)
    reached = [expert for expert in range(part.start, part.stop) if len(routes.tokens[expert])]

    def rounded(name: str, x: Tensor) -> Tensor:
        kernels: LayerKernels = rounding.by_weight[name]
        return kernels.round_input(x, rounding.stored_input_scale(name)) if kernels.activations else x

    def solved(sums: LayerStatistics, grid: Grid) -> Rounded:
        return round_rows(*sums.solve(grid.rounded_together), grid, signed, solver)

    sums = LayerStatistics(stacks[first][part], context, PRIOR_TOKENS, strength_for(grids[first]))
    for expert in reached:
        x = rounded(first, exact := routes.inputs[routes.tokens[expert]])
        sums.add(x, None if x is exact else exact, routes.weights[expert], expert - part.start)
    made = {first: solved(sums, grids[first])}
    values = grids[first].encode(*made[first]).dequantize(context.dtype).view(stacks[first][part].shape)
    sums = LayerStatistics(stacks[LAST][part], context, PRIOR_TOKENS, strength_for(grids[LAST]))
    for expert in reached:
        x, place = routes.inputs[routes.tokens[expert]], expert - part.start
        inner = rounded(LAST, _inner(mixture, rounded(first, x), values[place], expert, context))
        sums.add(
            inner, _inner(mixture, x, stacks[first][expert], expert, context), routes.weights[expert], place
        )
    return made | {LAST: solved(sums, grids[LAST])}
