"""One layer's part of the model's sensitivity, as the weights that its rounding gives to errors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hwqat.calibration.gptq import normalize_weights

LEAST_TOKEN_WEIGHT = 0.1  # of the mean


@dataclass(frozen=True)
class ErrorWeights:
    """How much an error in a layer's output counts."""

    tokens: Tensor
    """At each token, batch after batch."""
    outputs: Tensor

    @classmethod
    def even(cls, outputs: int) -> "ErrorWeights":
        return cls(torch.empty(0), torch.ones(outputs))

    def token_weights(self, lengths: Sequence[int]) -> list[Tensor]:
        """Return the weights for batches of those lengths, or equal ones if other tokens were measured."""
        weights = self.tokens if len(self.tokens) == sum(lengths) else torch.ones(sum(lengths))
        return list(normalize_weights(weights, LEAST_TOKEN_WEIGHT).split(list(lengths)))
