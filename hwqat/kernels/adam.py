"""The definition of Adam's step for low-bit moments and for bf16 weights.

It takes a tensor a piece at a time. Its fp32 and int64 intermediates come to some 40 bytes a weight, which
for a whole embedding would be more than all that the low-bit moments save.
"""

from functools import cache

import torch
from torch import Tensor

from hwqat.backend.hook_results import AdamStep, Moment

PIECE = 1 << 20  # weights, which any block's size divides
MIN_SPAN = 1e-12


def adam_step(weight: Tensor, grad: Tensor, first: Moment, second: Moment, step: AdamStep) -> None:
    (beta_1, beta_2), weights, grads = step.betas, weight.view(-1), grad.view(-1)
    for start in range(0, len(weights), PIECE):
        piece = slice(start, start + PIECE)
        w, g = weights[piece].float(), grads[piece].float()
        moments = _piece(first, piece), _piece(second, piece)
        if step.decoupled:
            w = w * (1 - step.lr * step.weight_decay)
        elif step.weight_decay:
            g = g + w * step.weight_decay
        mean = values_of(moments[0]) * beta_1 + g * (1 - beta_1)
        square = values_of(moments[1]) * beta_2 + g * g * (1 - beta_2)
        store(moments[0], mean)
        store(moments[1], square)
        spread = square.sqrt() * (1 - beta_2**step.number) ** -0.5 + step.eps
        w = w - mean * (step.lr / (1 - beta_1**step.number)) / spread
        weights[piece] = _rounded_at_random(w) if weight.dtype == torch.bfloat16 else w


def values_of(moment: Moment) -> Tensor:
    """Return a moment's values, flat and in fp32."""
    codes = moment.codes.view(-1)
    if moment.scales is None:
        return codes.float()
    if len(moment.levels) == 16:
        codes = torch.stack([codes >> 4, codes & 15], -1).view(-1)
    levels = _codebook(moment.levels, codes.device)[0].index_select(0, codes.int())
    return (levels.view(len(moment.scales), -1) * moment.scales[:, None]).view(-1)


def store(moment: Moment, values: Tensor) -> None:
    if moment.scales is not None:
        _, borders, by_rank = _codebook(moment.levels, values.device)
        blocks = values.view(len(moment.scales), -1)
        moment.scales.copy_(blocks.abs().amax(1).clamp(min=MIN_SPAN) / max(moment.levels))
        ranks = torch.bucketize(blocks / moment.scales[:, None], borders, out_int32=True, right=True)
        values = by_rank.index_select(0, ranks.view(-1))
        if len(moment.levels) == 16:
            values = values[::2] << 4 | values[1::2]
    moment.codes.view(-1).copy_(values)


def _piece(moment: Moment, piece: slice) -> Moment:
    codes = moment.codes.view(-1)
    if moment.scales is None:
        return Moment(codes[piece])
    per_byte = 2 if len(moment.levels) == 16 else 1
    block = len(codes) * per_byte // len(moment.scales)
    scales = moment.scales[piece.start // block : piece.stop // block]
    return Moment(codes[piece.start // per_byte : piece.stop // per_byte], scales, moment.levels)


@cache
def _codebook(levels: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the levels by code, the borders between them as they rise, and their codes in that order."""
    rising = sorted(set(levels))
    ordered, codes = torch.tensor(rising), torch.tensor([*map(levels.index, rising)], dtype=torch.uint8)
    return torch.tensor(levels).to(device), ((ordered[:-1] + ordered[1:]) / 2).to(device), codes.to(device)


def _rounded_at_random(x: Tensor) -> Tensor:
    """Round to bf16's values, up or down in proportion, so that updates below their step are not lost."""
    noise = torch.randint(1 << 16, x.shape, dtype=torch.int32, device=x.device)
    return torch.where(x.isnan(), x, ((x.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32))
