"""Evening out a layer's input channels, by moving a factor for each into whatever produces them.

The model computes the same function and keeps its architecture, so it still loads anywhere.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hwqat.calibration.activation_scales import input_scale
from hwqat.calibration.block_sequence import TOKENS_AT_ONCE
from hwqat.calibration.error_weights import ErrorWeights, joint_token_weights, normalize_weights
from hwqat.calibration.rounding_loss import SampledRows
from hwqat.calibration.statistics import input_importance, sampling_step
from hwqat.kernels.device import DeviceContext
from hwqat.kernels.layer_kernels import LayerKernels
from hwqat.layers.qat_linear import QatLinear
from hwqat.memory.activation_store import ActivationStore

MOST = 16.0
POWERS = 1 / 8, 1 / 4


def smoothing_factors(
    inputs: ActivationStore, readers: Mapping[QatLinear, ErrorWeights], context: DeviceContext
) -> Tensor | None:
    """Return what to divide each channel of the (tokens, in) inputs by, if anything promises less loss.

    Smoothing gives a channel finer weights at its neighbours' cost. Some layers gain a quarter by it and
    others lose as much, so each candidate's loss is estimated.
    """
    # Some batches will do, as only a low power of their sums is used.
    step = sampling_step(sum(inputs.lengths), inputs.stored[0].shape[1])
    sample, weights = inputs.every(step), joint_token_weights(readers.values(), inputs.lengths)[::step]
    importance = input_importance(sample, weights, context)
    by_row = {layer: normalize_weights(one.outputs) * one.outputs.mean() for layer, one in readers.items()}
    # What a squared error in each input costs.
    costs = {layer: own.to(context.device) @ layer.matrix.square() for layer, own in by_row.items()}
    by_token = any(one.kernels.activations and not one.kernels.grid.rounds_input_groups for one in readers)
    sizes = importance, _peaks(sample) if by_token else _energies(sample, weights)
    logs = torch.stack(sizes).clamp(min=1e-20).log() - _total(costs.values()).clamp(min=1e-20).log()
    logs -= logs.mean(1, keepdim=True)
    candidates = torch.cat([0 * logs[:1], *(power * logs for power in POWERS)]).exp().clamp(1 / MOST, MOST)
    losses = torch.zeros_like(candidates[:, 0])
    # Where groups run along the outputs, a channel has scales of its own.
    grouped = [layer for layer in readers if not layer.kernels.layout.groups_outputs]
    for grid, same in groupby(grouped, lambda layer: layer.kernels.grid):
        rows = SampledRows.join([SampledRows.of(layer.matrix, by_row[layer], context) for layer in same])
        losses += rows.losses(grid, importance / candidates**2, not grouped[0].positive_scales, candidates)
    for activations, same in groupby(readers, lambda layer: layer.kernels.activations):
        if activations:
            layers, x = list(same), next(iter(sample))[:TOKENS_AT_ONCE]
            own = _total(costs[layer] for layer in layers)
            losses += _input_losses(layers[0], x, weights[0][: len(x)].to(x.device), candidates, own)
    best = int(losses.argmin())
    return candidates[best] if best else None


def _total(parts: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(parts)).sum(0)


def _energies(inputs: Iterable[Tensor], weights: Sequence[Tensor]) -> Tensor:
    return _total(own.to(x.device) @ x.float().square() for x, own in zip(inputs, weights, strict=True))


def _peaks(inputs: Iterable[Tensor]) -> Tensor:
    """Return how often each channel comes near its token's largest, which sets the token's range."""
    squares = (x.float().square() for x in inputs)
    relative = (x.div_(x.amax(1, keepdim=True).clamp(min=1e-30)) for x in squares)
    return _total(x.square_().sum(0) for x in relative).sqrt()


def _input_losses(layer: QatLinear, x: Tensor, weights: Tensor, candidates: Tensor, costs: Tensor) -> Tensor:
    """Estimate each candidate's loss from rounding inputs such as x, given each channel's `costs`."""
    losses = []
    for factors in candidates:
        errors = squared_input_errors(layer.kernels, x / factors)
        losses.append(weights @ errors @ (costs * factors**2))
    return torch.stack(losses) / len(x)


def squared_input_errors(kernels: LayerKernels, x: Tensor) -> Tensor:
    """Return the squared errors of rounding (tokens, in) inputs, under any stored scale that suits them."""
    return (x.float() - kernels.round_input(x, input_scale(kernels, [x]))).square_()


def fold(
    factors: Tensor,
    readers: Sequence[QatLinear],
    earlier: Sequence[nn.Module],
    output: Callable[[], Tensor],
    dtype: torch.dtype,
) -> tuple[nn.Module, Tensor] | None:
    """Divide the input of `readers` by about `factors`, and multiply their weights to match.

    Which of the `earlier` modules can take the division, be it a norm or a linear layer, differs from
    family to family. So each is tried, and kept if the block's float `output` stays the same. Returns that
    module and the factors that were applied, which keep a norm's weight exact in the saved `dtype`, or None.
    """
    before = output()
    for producer in reversed(earlier):
        weight = _by_output(producer)
        if weight is None or len(weight) != len(factors):
            continue
        changed = [p for module in (producer, *readers) for p in module.parameters(recurse=False)]
        originals = [parameter.clone() for parameter in changed]
        for offset in (0, 1) if weight.ndim == 1 else (0,):  # Gemma's norms multiply by 1 + weight
            applied = divide_outputs(producer, weight, factors, offset, dtype)
            for reader in readers:
                reader.matrix.mul_(applied)
            if (applied != 1).any() and (output() - before).norm() <= 1e-4 * before.norm():
                return producer, applied
            for parameter, original in zip(changed, originals, strict=True):
                parameter.copy_(original)
    return None


def _by_output(module: nn.Module) -> Tensor | None:
    """Return the module's weight, with its output channels first."""
    if isinstance(module, QatLinear):
        return module.matrix
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None or weight.ndim > 2:
        return None
    return weight.T if isinstance(module, Conv1D) else weight


def divide_outputs(
    producer: nn.Module, weight: Tensor, factors: Tensor, offset: int, dtype: torch.dtype
) -> Tensor:
    """Divide a module's outputs by about the factors, through its parameters, and return those applied."""
    if weight.ndim == 1:
        gain = weight + offset
        new = (gain / factors - offset).to(dtype).float()
        usable = (new + offset) * gain > 0
        factors = torch.where(usable, gain / (new + offset), 1)
        weight.copy_(torch.where(usable, new, weight))
    else:
        weight.div_(factors.unsqueeze(1))
    if isinstance(bias := getattr(producer, "bias", None), Tensor):
        bias.div_(factors)
    return factors
