"""The KL that each weight would add under each of its schemes, without calibrating it in any."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.calibration.calibration_set import CalibrationSet
from hwqat.calibration.embeddings import embedding_factor
from hwqat.calibration.error_weights import ErrorWeights
from hwqat.calibration.gptq import InputStatistics, normalize_weights
from hwqat.calibration.rounding_loss import SampledRows
from hwqat.distributed import collectives
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import grid_of
from hwqat.layers.dense import rows
from hwqat.memory.activation_store import ActivationStore
from hwqat.terminal import progress


@torch.no_grad()
def estimate_losses(
    data: CalibrationSet, wanted: Mapping[str, Collection[Scheme]], signed: bool
) -> dict[str, dict[Scheme, float]]:
    """Estimate the KL in nats a token. Without a sensitivity these are relative errors, which only rank."""
    model, found = data.model, data.sensitivity
    by_input, losses = dict(_input_importance(data, wanted)), {}
    for key, schemes in wanted.items():
        weight = model.structure.layout(key).to_rows(model.module.get_parameter(key))
        by_row, by_column = torch.ones(len(weight)), torch.zeros(weight.shape[1])
        if key in found.grams:
            by_row, by_column = (
                normalize_weights(found.outputs[key]),
                embedding_factor(key, len(by_column), found).importance,
            )
        elif key in by_input:
            by_row, by_column = normalize_weights(found.outputs[key]), by_input[key]
            if model.structure.layout(key).groups_outputs:
                by_row, by_column = by_column, by_row / len(by_row) * len(by_column)
        elif key in found.experts:
            by_column += found.experts[key].mean()
        elif not found.count:
            by_column += 1 / weight.float().square().mean().clamp(min=1e-30).cpu() / len(by_column)
        by_row = by_row / len(by_row) / (2 * max(found.count, 1))
        sample = SampledRows.of(weight, by_row)
        losses[key] = {one: sample.loss(grid_of(one), by_column, signed) for one in schemes}
    return losses


def _input_importance(data: CalibrationSet, keys: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield for each linear layer what a squared error at each input costs, if it is made in every row."""
    if (blocks := data.blocks) is None:
        return
    context, found = data.model.context, data.sensitivity
    recorded, hidden = data.calls(), data.first_inputs()
    with progress("Allocating bits", len(blocks.names)) as advance:
        for name, (_, *calls) in context.memory.each(zip(blocks.names, recorded, strict=True)):
            block, seen = blocks.float_block(name), dict[str, ActivationStore]()
            with ExitStack() as hooks, context.autocast():
                for inner, module in block.named_modules(prefix=name):
                    if (key := f"{inner}.weight") in keys and key in found.tokens:
                        keep = partial(_keep, seen.setdefault(key, context.memory.activations()))
                        hooks.enter_context(module.register_forward_pre_hook(keep))
                hidden = context.memory.activations(
                    one.given(x, context.device).run(block) for one, x in zip(calls, hidden, strict=True)
                )
            reached = [key for key, inputs in seen.items() if sum(inputs.lengths)]
            yield from zip(
                reached, collectives.shared(partial(_importance, data, seen), reached), strict=True
            )
            del block, seen
            advance("")


def _importance(data: CalibrationSet, seen: dict[str, ActivationStore], key: str) -> Tensor:
    inputs, weights = seen.pop(key), ErrorWeights(data.sensitivity.tokens[key], data.sensitivity.outputs[key])
    statistics = InputStatistics.of(inputs, weights.token_weights(inputs.lengths), data.model.context)
    tokens = statistics.tokens
    inputs.stored.clear()
    return statistics.factor().importance * weights.outputs.sum() / tokens


def _keep(inputs: ActivationStore, _: nn.Module, args: tuple[Any, ...]) -> None:
    if args:
        inputs.append(rows(args[0]))
