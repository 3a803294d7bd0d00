"""Choosing the scales that a model stores for its activations: NVFP4's for inputs, and the FP8 cache's."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.calibration.block_sequence import Call, hidden_of
from hwqat.calibration.passes import Reached
from hwqat.calibration.statistics import SAMPLED_TOKENS
from hwqat.distributed import collectives
from hwqat.grids.floats import E2M1, E4M3, power_of_two_below
from hwqat.grids.input_groups import group_maxima
from hwqat.kernels.layer_kernels import LayerKernels
from hwqat.layers.cache_rounding import CacheRounding, Pair
from hwqat.layers.weight_quantizer import WeightQuantizer

MOST_SPARE_OCTAVES = 3
FAINT_SHARE = 0.01  # of the groups, whose scales may fall below E4M3's normal numbers
LEAST_INPUT = 2.0**-20  # so that zeros have a finite scale
CACHE_SPARE = 2  # the cache's range is at least so many times the largest value that was seen
CACHE_CANDIDATES = 16  # in one octave
CACHE_SCALES = 2.0**-14, 2.0**14  # which fp16 holds


def input_scale(kernels: LayerKernels, inputs: Iterable[Tensor]) -> Tensor | None:
    """Return the scale to store for these (tokens, in) inputs, if the scheme stores one and there are any.

    E4M3 spans 15 octaves, so the scale only decides which groups are clipped and which fade. It is a power of
    two that clips none of these, and leaves as much room for larger inputs as the faintest groups allow.
    """
    if not kernels.grid.stores_input_scale:
        return None
    if not (parts := [group_maxima(x, kernels.grid.scheme).flatten() for x in inputs if len(x)]):
        return None
    maxima = torch.cat(parts)
    tightest = power_of_two_below(
        E4M3.greatest * E2M1.greatest / maxima.amax().clamp(min=LEAST_INPUT).view(1)
    )
    candidates = tightest * 0.5 ** torch.arange(1.0, MOST_SPARE_OCTAVES + 1, device=maxima.device)
    least = E4M3.least_normal * E2M1.greatest / candidates
    faint = torch.stack([((maxima > 0) & (maxima < one)).float().mean() for one in least])
    return tightest * 0.5 ** (faint <= FAINT_SHARE).float().sum()


def set_input_scale(quantizer: WeightQuantizer, scale: Tensor | None, name: str = "weight") -> None:
    if scale is not None and (stored := quantizer.stored_input_scale(name)) is not None:
        stored.copy_(scale)


def agreed(work: Callable[[], Any]) -> Any:
    """Return what `work` gives on one rank. The ranks' arithmetic may differ, and their scales must not."""
    return next(collectives.shared(lambda _: work(), [None]))


def calibrate_cache(
    block: nn.Module, attention: nn.Module, rounding: CacheRounding, calls: Iterable[Call]
) -> None:
    """Give each head the scale under which rounding moves the attention's output least, and turn it on.

    FP8's relative error halves from the bottom of an octave to its top. The few channels and tokens that
    matter most hold nearly constant values, so it pays to choose where in their octaves those fall.
    """
    scales = agreed(lambda: _best_cache_scales(block, attention, rounding, calls))
    if scales is not None:
        rounding.scales.copy_(scales)
    rounding.enabled = True


def _best_cache_scales(
    block: nn.Module, attention: nn.Module, rounding: CacheRounding, calls: Iterable[Call]
) -> Tensor | None:
    largest, samples, tokens = torch.zeros_like(rounding.scales), list[tuple[Pair, Pair]](), 0
    chance = torch.Generator().manual_seed(0)
    for call in calls:
        is_sampled = tokens < SAMPLED_TOKENS
        if not (seen := _keys_and_values(block, attention, rounding, call, chance if is_sampled else None)):
            continue
        largest = largest.maximum(torch.stack([x.abs().amax((0, 2, 3)).float() for x in seen[0]]))
        samples += [(seen[0], seen[1])] if is_sampled else []
        tokens += call.hidden.shape[:-1].numel()
    if not samples:
        return None
    least = (largest * (CACHE_SPARE / E4M3.greatest)).clamp(*CACHE_SCALES)
    octave = power_of_two_below(least)
    steps = 1 + torch.arange(CACHE_CANDIDATES, device=least.device).view(-1, 1, 1) / CACHE_CANDIDATES
    candidates = torch.where(octave * steps < least, 2 * octave * steps, octave * steps)
    losses = torch.zeros_like(candidates)
    for pair, slopes in samples:
        for which, (x, slope) in enumerate(zip(pair, slopes, strict=True)):
            for loss, scales in zip(losses, candidates, strict=True):
                errors = (rounding.values(x, scales[which]) - x).float()
                loss[which] += errors.mul_(slope).square_().sum((0, 2, 3))
    return candidates.gather(0, losses.min(0, keepdim=True).indices)[0]


def _keys_and_values(
    block: nn.Module,
    attention: nn.Module,
    rounding: CacheRounding,
    call: Call,
    chance: torch.Generator | None,
) -> list[Pair]:
    """Return a batch's keys and values, and with `chance` their slopes for a random sum of the outputs."""
    found: list[Pair] = []

    def note(keys: Tensor, values: Tensor) -> Pair:
        found.append((keys.detach().requires_grad_(), values.detach().requires_grad_()))
        if chance is None:
            raise Reached
        return found[0]

    def differentiate(_: nn.Module, __: Any, output: Any) -> None:
        hidden = hidden_of(output)
        direction = torch.randn(hidden.shape, generator=chance).to(hidden)
        keys, values = torch.autograd.grad(hidden, found[0], direction)
        found.append((keys, values))
        raise Reached

    rounding.instead = note
    try:
        with suppress(Reached), attention.register_forward_hook(differentiate), torch.enable_grad():
            call.run(block)
    finally:
        rounding.instead = None
    return [(keys.detach(), values.detach()) for keys, values in found]
