"""Evening out a layer's input channels, by moving a factor for each into whatever produces them.

The model computes the same function and keeps its architecture, so it still loads anywhere.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hwqat.layers.qat_linear import QatLinear

STRENGTH = 0.5
MOST = 16.0


def smoothing_factors(inputs: Iterable[Tensor], weight: Tensor) -> Tensor:
    """What to divide each channel by, from (tokens, in) inputs and the (out, in) weight that reads them.

    A token's range is set by its largest channel, so a channel counts by how often it comes close to that.
    """
    sizes = torch.zeros(weight.shape[1], device=weight.device)
    for x in inputs:
        x = x.float()
        sizes += (x / x.abs().amax(1, keepdim=True).clamp(min=1e-20)).square_().square_().sum(0)
    logs = STRENGTH * (sizes.clamp(min=1e-20).log() / 4 - weight.square().mean(0).clamp(min=1e-20).log() / 2)
    return (logs - logs.mean()).exp().clamp(1 / MOST, MOST)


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
    """The module's weight, with its output channels first."""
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
