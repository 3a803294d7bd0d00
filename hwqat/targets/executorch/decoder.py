"""The model as ExecuTorch's LLM runner calls it: tokens and their position in, the next logits out."""

import inspect
from types import MethodType
from typing import Any

import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  # defines torch.ops.llama
from torch import Tensor, nn
from transformers import AttentionInterface

from hwqat.grids.tensors import QuantizedWeight
from hwqat.models.weights import Weights
from hwqat.targets.executorch.layers import DelegatedLinear, QuantizedEmbedding

ATTENTION = "hwqat_executorch"


class CachedDecoder(nn.Module):
    """transformers' own model in fp32, around our layers and a KV cache of `context` tokens."""

    def __init__(self, weights: Weights, context: int) -> None:
        super().__init__()
        self.model, self.context = _assembled(weights), context
        config, body = self.model.config, self.model.model
        # transformers makes no mask for an attention that it does not know.
        AttentionInterface.register(ATTENTION, _attend)
        config._attn_implementation = ATTENTION
        for attention in (block.self_attn for block in body.layers):
            shape = 1, context, config.num_key_value_heads, attention.head_dim
            attention.keys, attention.values = (nn.Buffer(torch.zeros(shape), persistent=False) for _ in "kv")
        # Its decorator cannot be traced, and only changes the frequencies of texts beyond `context`.
        body.rotary_emb.forward = MethodType(inspect.unwrap(type(body.rotary_emb).forward), body.rotary_emb)

    def forward(self, tokens: Tensor, start: Tensor) -> Tensor:
        """Return (1, vocabulary) logits after the (1, length) `tokens`, which begin at (1,) `start`."""
        first, length = start.item(), tokens.shape[1]
        torch._check(first >= 0)
        torch._check(first + length <= self.context)
        positions = (torch.arange(length) + start)[None]
        inputs = {"input_ids": tokens, "position_ids": positions, "place": (first, positions)}
        logits: Tensor = self.model(**inputs, use_cache=False, logits_to_keep=1).logits
        return logits[:, 0]


def _assembled(weights: Weights) -> Any:
    schemes = weights.assignment.schemes if weights.assignment else {}
    model, structure = weights.assemble(torch.float32, True, without=schemes), weights.spec.structure
    for key, scheme in schemes.items():
        name, weight = key.removesuffix(".weight"), weights.load(structure.ties.get(key, key))
        assert isinstance(weight, QuantizedWeight)
        old = model.get_submodule(name)
        if name == structure.embedding:
            model.set_submodule(name, QuantizedEmbedding(weight, scheme, getattr(old, "embed_scale", None)))
        else:
            model.set_submodule(name, DelegatedLinear(weight, scheme, old.bias))
    return model


def _attend(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    place: tuple[int, Tensor],
    scaling: float,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Attend with (1, heads, tokens, size) inputs. Return (1, tokens, heads, size), the kernels' order."""
    (first, positions), context, hidden = place, layer.keys.shape[1], None
    torch.ops.llama.update_cache(key.transpose(1, 2), layer.keys, first)
    torch.ops.llama.update_cache(value.transpose(1, 2), layer.values, first)
    if sliding_window and sliding_window < context:
        distance = positions.view(-1, 1) - torch.arange(context)
        hidden = torch.where((distance >= 0) & (distance < sliding_window), 0.0, -torch.inf)
    inputs = query.transpose(1, 2), layer.keys, layer.values
    return torch.ops.llama.custom_sdpa(*inputs, first, hidden, 0.0, hidden is None, scaling), None
