"""One layer's part of the model's sensitivity, as the weights that its rounding gives to errors."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class ErrorWeights:
    """How much an error in a layer's output counts."""

    tokens: Tensor
    """At each token, batch after batch."""
    outputs: Tensor
    attention_heads: Tensor | None = None
    """How errors in two outputs of one attention head count together, as (heads, size, size)."""

    @classmethod
    def even(cls, outputs: int) -> "ErrorWeights":
        return cls(torch.empty(0), torch.ones(outputs))

    def with_outputs_divided(self, factors: Tensor) -> "ErrorWeights":
        """Return the weights with the heads' sums as they are once smoothing has divided the outputs."""
        if self.attention_heads is None:
            return self
        by_head = factors.cpu().view(len(self.attention_heads), -1, 1)
        return replace(self, attention_heads=self.attention_heads * by_head * by_head.mT)

    def token_weights(self, lengths: Sequence[int]) -> list[Tensor]:
        """Return the weights for batches of those lengths, or equal ones if other tokens were measured.

        They are square roots, since a few dozen tokens could otherwise outweigh all the others.
        """
        weights = self.tokens if len(self.tokens) == sum(lengths) else torch.ones(sum(lengths))
        return list(normalize_weights(weights.sqrt()).split(list(lengths)))


def joint_token_weights(layers: Collection[ErrorWeights], lengths: Sequence[int]) -> list[Tensor]:
    """Return the token weights of layers that read one input, each counted by its part in the loss."""
    by_layer = [torch.cat(one.token_weights(lengths)) * one.outputs.sum() for one in layers]
    return list(normalize_weights(torch.stack(by_layer).sum(0), 0).split(list(lengths)))


def normalize_weights(weights: Tensor, floor: float = 0.1) -> Tensor:
    """Scale each row to a mean of 1, with none under `floor`: what a sample neglects may matter elsewhere."""
    mean = weights.mean(-1, keepdim=True)
    return torch.where(mean > 0, weights / mean * (1 - floor) + floor, 1)
