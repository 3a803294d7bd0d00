"""The definition of each of the `ModelKernels`, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hwqat.backend.hook_results import Decoder, Projection


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * cos.unsqueeze(1) + torch.cat([-second, first], -1) * sin.unsqueeze(1)).to(x.dtype)


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    is_causal, attend = query.shape[2] > 1, functional.scaled_dot_product_attention
    return attend(query, key, value, is_causal=is_causal, scale=scale, enable_gqa=True)


def token_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return each token's KL divergence of q from p, given their (tokens, vocabulary) log-probabilities."""
    return (log_p - log_q).mul_(log_p.exp()).sum(-1)


def token_losses(
    logits: Tensor, targets: Tensor, teacher: Tensor | None, kl_share: float, gradient: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the summed label loss and KL, and if `gradient` is set, the logits' gradient of their mix."""
    log_q, wanted = logits.float().log_softmax(-1), targets.unsqueeze(1)
    label_loss = -log_q.gather(1, wanted).sum()
    kl = torch.zeros_like(label_loss)
    if teacher is not None:
        # Models that share a tokenizer may pad their vocabularies to different sizes.
        shared = min(teacher.shape[1], logits.shape[1])
        log_p = teacher[:, :shared].float().log_softmax(-1)
        kl = token_kl(log_p, log_q[:, :shared]).sum()
    if gradient:
        log_q.exp_().scatter_(1, wanted, log_q.gather(1, wanted) - (1 - kl_share))
        if teacher is not None:
            log_q[:, :shared].sub_(log_p.exp_(), alpha=kl_share)
    return torch.stack([label_loss, kl]), log_q


def decode(
    model: Decoder, hidden: Tensor, cos: Tensor, sin: Tensor, cache: Sequence[Tensor], position: int
) -> Tensor:
    def project(layer: Projection, x: Tensor) -> Tensor:
        y = layer.weight.float() @ x if isinstance(layer.weight, Tensor) else layer.weight(x[None])[0]
        return y if layer.bias is None else y + layer.bias

    def rotated(layer: Projection, x: Tensor, norm: Tensor | None) -> Tensor:
        heads = project(layer, x).view(-1, model.head_size)
        heads = heads if norm is None else rms_norm(heads, norm, model.eps)
        return rotary(heads[None, :, None], cos[None, None], sin[None, None])[0, :, 0]

    hidden = hidden.float()
    for block, keys, values in zip(model.blocks, cache[::2], cache[1::2], strict=True):
        x = rms_norm(hidden, block.attention_norm, model.eps)
        keys[:, position] = rotated(block.key, x, block.key_norm)
        values[:, position] = project(block.value, x).view(-1, model.head_size)
        query = rotated(block.query, x, block.query_norm)[None, :, None]
        key, value = (part[None, :, : position + 1].float() for part in (keys, values))
        hidden = hidden + project(block.output, attention(query, key, value, model.head_size**-0.5).flatten())
        x = rms_norm(hidden, block.mlp_norm, model.eps)
        hidden = hidden + project(block.down, swiglu(project(block.gate, x), project(block.up, x)))
    return project(model.head, rms_norm(hidden, model.norm, model.eps))
