"""The KL that each weight would add under each of its schemes, without calibrating it in any."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.calibration.attention_heads import rounds_by_heads, share_left
from hwqat.calibration.calibration_set import CalibrationSet
from hwqat.calibration.damping import STRENGTH_OF_ESTIMATES
from hwqat.calibration.embeddings import embedding_factor
from hwqat.calibration.error_weights import ErrorWeights, joint_token_weights, normalize_weights
from hwqat.calibration.head_smoothing import HeadSmoothing
from hwqat.calibration.rounding_loss import SampledRows
from hwqat.calibration.smoothing import squared_input_errors
from hwqat.calibration.statistics import input_importance, sampling_step
from hwqat.distributed import collectives
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import grid_of
from hwqat.layers.dense import rows
from hwqat.memory.activation_store import ActivationStore
from hwqat.memory.plan import MemoryPlan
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
        smoothing = HeadSmoothing.of(data, key)
        if key in found.grams:
            by_row, by_column = (
                normalize_weights(found.outputs[key]),
                embedding_factor(key, len(by_column), found, model.context, 1, smoothing).importance[0].cpu(),
            )
        elif key in by_input:
            by_row, by_column = normalize_weights(found.outputs[key]), by_input[key].importance
            if model.structure.layout(key).groups_outputs:
                by_row, by_column = by_column, by_row / len(by_row) * len(by_column)
        elif key in found.experts:
            by_column += found.experts[key].mean()
        elif not found.count:
            by_column += 1 / weight.float().square().mean().clamp(min=1e-30).cpu() / len(by_column)
        by_row = by_row / len(by_row) / (2 * max(found.count, 1))
        sample = SampledRows.of(weight, by_row, model.context)
        sample = replace(sample, weight=smoothing.stretched(sample.weight)) if smoothing else sample
        losses[key] = {one: float(sample.losses(grid_of(one), by_column[None], signed)) for one in schemes}
        if key in found.attention_heads:
            share, layout = share_left(found.attention_heads[key]), model.structure.layout(key)
            losses[key] |= {
                one: share * losses[key][one] for one in schemes if rounds_by_heads(grid_of(one), layout)
            }
        if key in by_input:
            energy = (sample.shares @ sample.weight.square()).cpu()
            for one, errors in by_input[key].errors.items():
                if one in schemes:
                    losses[key][one] += float(errors @ energy)
        elif key in found.experts:  # a float format's relative error is the same in inputs as in weights
            losses[key] = {one: loss * (1 + _rounds_inputs(schemes)) for one, loss in losses[key].items()}
    return losses


@dataclass(frozen=True)
class _Inputs:
    """What a linear layer's inputs say of its loss. Each tensor has a value for each input."""

    importance: Tensor
    """What a squared error in a weight costs, if it is made in every row."""
    errors: dict[Scheme, Tensor]
    """The mean squared error of rounding the inputs, for the schemes among which that differs."""

    def times(self, factor: Tensor) -> "_Inputs":
        return _Inputs(self.importance * factor, {one: x * factor for one, x in self.errors.items()})


def _rounds_inputs(schemes: Collection[Scheme]) -> bool:
    """Return whether a choice among these schemes decides how coarse the inputs are, too."""
    return any(grid_of(one).rounds_input_groups for one in schemes)


def _input_importance(
    data: CalibrationSet, wanted: Mapping[str, Collection[Scheme]]
) -> Iterator[tuple[str, _Inputs]]:
    if (blocks := data.blocks) is None:
        return
    context, found = data.model.context, data.sensitivity
    keys = [key for key in wanted if key in found.tokens]
    widest = max((data.model.structure.layout(key).features[1] for key in keys), default=0)
    step = sampling_step(found.count, widest)
    sample = replace(data, batches=data.batches[::step])
    recorded, hidden = sample.calls(), sample.first_inputs()
    with progress("Allocating bits", len(blocks.names)) as advance:
        for name, (_, *calls) in context.memory.each(zip(blocks.names, recorded, strict=True)):
            block, seen = blocks.float_block(name), _SeenInputs(context.memory)
            with ExitStack() as hooks, context.autocast():
                for inner, module in block.named_modules(prefix=name):
                    if (key := f"{inner}.weight") in keys:
                        hooks.enter_context(module.register_forward_pre_hook(partial(seen.keep, key)))
                hidden = context.memory.activations(
                    one.given(x, context.device).run(block) for one, x in zip(calls, hidden, strict=True)
                )
            groups = seen.siblings()
            shared = collectives.shared(partial(_importance, data, step, wanted), groups)
            for (readers, _), inputs in zip(groups, shared, strict=True):
                yield from ((key, inputs.times(found.outputs[key].sum())) for key in readers)
            del block, seen, groups
            advance("")


class _SeenInputs:
    """The inputs of a block's layers. One that several layers read in a row is kept once."""

    def __init__(self, memory: MemoryPlan) -> None:
        self._inputs: dict[str, ActivationStore] = defaultdict(memory.activations)
        self._first_readers: dict[str, str] = {}
        self._last: tuple[str, Tensor | None] = "", None

    def keep(self, key: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        for x in args[:1]:
            first = self._first_readers.setdefault(key, self._last[0] if x is self._last[1] else key)
            if first == key and x.numel():
                self._inputs[key].append(rows(x))
            self._last = first, x

    def siblings(self) -> list[tuple[list[str], ActivationStore]]:
        readers = self._first_readers
        return [([key for key in readers if readers[key] == first], x) for first, x in self._inputs.items()]


def _importance(
    data: CalibrationSet,
    step: int,
    wanted: Mapping[str, Collection[Scheme]],
    group: tuple[list[str], ActivationStore],
) -> _Inputs:
    (readers, inputs), found = group, data.sensitivity
    layers = [ErrorWeights(found.tokens[key], found.outputs[key]) for key in readers]
    lengths = [batch["input_ids"].numel() for batch in data.batches]
    if inputs.lengths == lengths[::step]:
        weights = joint_token_weights(layers, lengths)[::step]
    else:  # only some tokens reach it
        weights = joint_token_weights(layers, inputs.lengths)
    context, errors = data.model.context, {}
    schemes = dict.fromkeys(one for key in readers for one in wanted[key])
    for scheme in schemes if _rounds_inputs(schemes) else ():
        kernels = context.kernels.for_layer(scheme, data.model.structure.layout(readers[0]))
        sums = [
            own.to(x.device) @ squared_input_errors(kernels, x)
            for x, own in zip(inputs, weights, strict=True)
        ]
        errors[scheme] = torch.stack(sums).sum(0).cpu() / torch.cat(weights).sum()
    return _Inputs(input_importance(inputs, weights, context, STRENGTH_OF_ESTIMATES).cpu(), errors)
