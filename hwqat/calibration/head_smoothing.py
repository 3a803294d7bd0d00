"""Shrinking the huge inputs of a head whose weights for them are nearly the same in every row.

GPT-2 has some that are 500 times the usual size. They only shift all logits alike, but llama.cpp rounds the
head's input to int8, where they would leave nothing of their neighbours. So the last norm divides them, and
each one's column is stretched around its mean. Only a tied embedding notices, so the stretch is limited.
"""

import copy
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.calibration.block_sequence import probe_of
from hwqat.calibration.calibration_set import CalibrationSet
from hwqat.calibration.smoothing import divide_outputs
from hwqat.errors import UserError
from hwqat.grids.tensors import row_slices
from hwqat.layers.replacing import standing_in
from hwqat.models.prediction import LogitTransform

MOST_CHANGE = 0.25  # of a usual weight, by which a column may change
LEFT_OVER = 4  # times the usual size, which an input keeps
LEAST_FACTOR = 2


@dataclass(frozen=True)
class HeadSmoothing:
    factors: Tensor
    means: Tensor
    norm: dict[str, Tensor]
    """The last norm's new parameters, by their keys."""

    @classmethod
    def of(cls, data: CalibrationSet, key: str) -> "HeadSmoothing | None":
        """Return the smoothing of that weight, if it is the head's and has such inputs."""
        structure, head = data.model.structure, f"{data.model.structure.head}.weight"
        if key != structure.ties.get(head, head) or key not in data.sensitivity.grams:
            return None
        sizes = data.sensitivity.grams[key].diagonal().sqrt()
        wanted = sizes / (LEFT_OVER * sizes.median()).clamp(min=1e-30)
        if wanted.max() < LEAST_FACTOR:
            return None
        means, spreads = _column_moments(data.model.module.get_parameter(key))
        factors = torch.minimum(wanted, 1 + MOST_CHANGE * spreads.median() / spreads.clamp(min=1e-30))
        if factors.max() < LEAST_FACTOR or not (found := _last_norm(data)):
            return None
        divided = _divided(*found, factors.where(factors >= LEAST_FACTOR, 1), data.model.module.config.dtype)
        return cls(divided[0], means, divided[1]) if divided else None

    def stretched(self, rows: Tensor) -> Tensor:
        """Return rows of the head's weight for the divided inputs, in fp32."""
        return rows + (rows.float() - self.means.to(rows.device)) * (self.factors.to(rows.device) - 1)


def _column_moments(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and standard deviation, on the host."""
    means = torch.stack([weight[rows].float().sum(0) for rows in row_slices(weight)]).sum(0) / len(weight)
    squares = torch.stack([(weight[rows] - means).square_().sum(0) for rows in row_slices(weight)]).sum(0)
    return means.cpu(), (squares / len(weight)).sqrt().cpu()


def _last_norm(data: CalibrationSet) -> tuple[str, nn.Module, Tensor] | None:
    """Return the module that makes the head's input, with its name and an input, if a shift is harmless."""
    model, structure, blocks = data.model.module, data.model.structure, data.blocks
    assert blocks is not None
    ran, read = list[tuple[str, nn.Module, Tensor, Any]](), list[Tensor]()

    def note(name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        ran.extend((name, module, x, output) for x in args[:1])

    def head(hidden: Tensor) -> Tensor:
        read.append(hidden)
        vocabulary = structure.shapes[f"{structure.head}.weight"][0]
        return LogitTransform.probe(vocabulary).to(hidden.device).view(1, 1, -1)

    with ExitStack() as hooks, standing_in(model, {structure.head: head}):
        for key, shape in structure.shapes.items():
            if len(shape) == 1 and key.endswith(".weight") and not structure.is_in_block(key):
                name = key.removesuffix(".weight")
                hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(note, name)))
        output = blocks.run_around(
            probe_of(data.batches[0]), lambda name, x, *_, **__: blocks.as_returned(name, x)
        )
    try:
        is_capped = LogitTransform.fit(output.logits.flatten().float().cpu()).cap is not None
    except UserError:
        return None
    is_direct = ran and len(read) == 1 and ran[-1][3].equal(read[0])
    return ran[-1][:3] if is_direct and not is_capped else None


def _divided(
    name: str, norm: nn.Module, x: Tensor, factors: Tensor, dtype: torch.dtype
) -> tuple[Tensor, dict[str, Tensor]] | None:
    """Return about those factors, and the parameters under which the norm's output is divided by them."""
    for offset in 0, 1:  # some norms multiply by 1 + weight
        own: Any = copy.deepcopy(norm).float()
        before = own(x.float())
        applied = divide_outputs(own, own.weight, factors.to(x.device), offset, dtype)
        if (own(x.float()) * applied - before).norm() <= 1e-4 * before.norm():
            return applied.cpu(), {key: value.detach().cpu() for key, value in own.named_parameters(name)}
    return None
