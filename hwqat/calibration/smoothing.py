"""Evening out a layer's input channels, by moving a factor for each into whatever produces them.

The model computes the same function and keeps its architecture, so it still loads anywhere.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hwqat.calibration.error_weights import ErrorWeights
from hwqat.calibration.gptq import InputStatistics, normalize_weights
from hwqat.calibration.rounding_loss import SampledRows
from hwqat.kernels.device import DeviceContext
from hwqat.layers.qat_linear import QatLinear
from hwqat.memory.activation_store import ActivationStore

MOST = 16.0
POWERS = 1 / 8, 1 / 4
SAMPLED_TOKENS = 4096


def smoothing_factors(
    inputs: ActivationStore, readers: Mapping[QatLinear, ErrorWeights], context: DeviceContext
) -> Tensor | None:
    """Return what to divide each channel of the (tokens, in) inputs by, if anything promises less loss.

    Smoothing gives a channel finer weights at its neighbours' cost. Some layers gain a quarter by it and
    others lose as much, so each candidate's loss is estimated.
    """
    by_layer = [torch.cat(one.token_weights(inputs.lengths)) * one.outputs.sum() for one in readers.values()]
    weights = normalize_weights(torch.stack(by_layer).sum(0), 0).split(inputs.lengths)
    importance = _importance(inputs, weights, context)
    energy = torch.cat([layer.matrix for layer in readers]).square_().mean(0).cpu()
    candidates = [torch.ones_like(energy)]
    for sizes in (importance, _peaks(inputs)):
        logs = sizes.clamp(min=1e-20).log() - energy.clamp(min=1e-20).log()
        candidates += [(power * (logs - logs.mean())).exp().clamp(1 / MOST, MOST) for power in POWERS]
    first = next(iter(inputs))
    losses = [_losses(*reader, candidates, importance, first, weights[0]) for reader in readers.items()]
    best = int(torch.stack(losses).sum(0).argmin())
    return candidates[best].to(context.device) if best else None


def _importance(inputs: ActivationStore, weights: Sequence[Tensor], context: DeviceContext) -> Tensor:
    """Return each channel's importance for one token. Some batches will do, as only a low power is used."""
    enough = max(SAMPLED_TOKENS, 2 * inputs.stored[0].shape[1])
    step = max(1, sum(inputs.lengths) // enough)
    sampled = list(weights[::step])
    statistics = InputStatistics.of(islice(inputs, 0, None, step), sampled, context)
    return statistics.factor().importance / float(torch.cat(sampled).sum())


def _peaks(inputs: ActivationStore) -> Tensor:
    """Return how often each channel comes near its token's largest, which sets the token's range."""
    relative = (x.float() / x.abs().amax(1, keepdim=True).clamp(min=1e-20) for x in inputs)
    return torch.stack([x.square_().square_().sum(0) for x in relative]).sum(0).sqrt().cpu()


def _losses(
    layer: QatLinear,
    counts: ErrorWeights,
    candidates: list[Tensor],
    importance: Tensor,
    x: Tensor,
    weights: Tensor,
) -> Tensor:
    """Estimate each candidate's loss, from rounding the weight and from rounding inputs such as `x`."""
    kernels, by_row = layer.kernels, normalize_weights(counts.outputs) * counts.outputs.mean()
    grid, signed, losses = kernels.grid, not layer.positive_scales, torch.zeros(len(candidates))
    if not kernels.layout.groups_outputs:  # else a channel has scales of its own
        sample = SampledRows.of(layer.matrix, by_row)
        losses += torch.tensor([sample.times(f).loss(grid, importance / f**2, signed) for f in candidates])
    if kernels.activations:
        by_column = by_row.to(x.device) @ layer.matrix.square()
        for index, factors in enumerate(one.to(x.device) for one in candidates):
            smooth = x.float() / factors
            errors = (kernels.round_input(smooth) - smooth).square() @ (by_column * factors**2)
            losses[index] += (errors.cpu() * weights).mean()
    return losses


def fold(
    factors: Tensor,
    readers: Sequence[QatLinear],
    earlier: Sequence[nn.Module],
    output: Callable[[], Tensor],
    dtype: torch.dtype,
) -> Tensor | None:
    """Divide the input of `readers` by about `factors`, and multiply their weights to match.

    Which of the `earlier` modules can take the division, be it a norm or a linear layer, differs from
    family to family. So each is tried, and kept if the block's float `output` stays the same. Returns the
    factors that were applied, which keep a norm's weight exact in the saved `dtype`, or None.
    """
    before = output()
    for producer in reversed(earlier):
        weight = _by_output(producer)
        if weight is None or len(weight) != len(factors):
            continue
        changed = [p for module in (producer, *readers) for p in module.parameters(recurse=False)]
        originals = [parameter.clone() for parameter in changed]
        for offset in (0, 1) if weight.ndim == 1 else (0,):  # Gemma's norms multiply by 1 + weight
            applied = _divide(producer, weight, factors, offset, dtype)
            for reader in readers:
                reader.matrix.mul_(applied)
            if (applied != 1).any() and (output() - before).norm() <= 1e-4 * before.norm():
                return applied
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


def _divide(producer: nn.Module, weight: Tensor, factors: Tensor, offset: int, dtype: torch.dtype) -> Tensor:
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
