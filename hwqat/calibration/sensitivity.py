"""How much an error in each layer's output moves the model's predictions.

Near the float model, the KL that an error e in a layer's output causes is half the mean of (g . e)^2, where g
is the gradient there of a random function of the logits whose covariance is their Fisher matrix. Only sums
are kept: of g^2 for each token and for each output, and of products within each attention head.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hwqat.kernels.device import HOST

KINDS = "tokens", "outputs", "attention_heads", "grams", "experts"
NOT_FINITE = "Calibration met activations that are not finite. Try dtype=fp32, or quant.init=rtn."


@dataclass(frozen=True)
class Sensitivity:
    """All are on the host. A weight goes by its key, and a tied embedding by its first."""

    count: int
    """Of the tokens."""
    tokens: dict[str, Tensor] = field(default_factory=dict)
    """For a linear layer, |g|^2 at each token, in one tensor: many small ones would pin a CPU's heap."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """For a linear layer or an embedding, the share of the loss that each output's row has."""
    attention_heads: dict[str, Tensor] = field(default_factory=dict)
    """For a linear layer that feeds attention heads, the (heads, size, size) sums of `head_grams`."""
    grams: dict[str, Tensor] = field(default_factory=dict)
    """For an embedding, the (in, in) matrix H for which an error d in every row costs d.T @ H @ d / 2."""
    experts: dict[str, Tensor] = field(default_factory=dict)
    """For a stack of experts, the (in,) diagonal of that."""

    def extend(self, later: "Sensitivity") -> None:
        """Take in the sums over the tokens that follow."""
        for key, weights in later.tokens.items():
            append_to(self.tokens, key, weights)
        for kind in KINDS[1:]:
            for key, sums in getattr(later, kind).items():
                add_to(getattr(self, kind), key, sums)

    def flat(self) -> dict[str, Tensor]:
        sums = {f"{kind} {key}": x for kind in KINDS for key, x in getattr(self, kind).items()}
        return sums | {"count": torch.tensor(self.count)}

    @classmethod
    def from_flat(cls, flat: Mapping[str, Tensor]) -> "Sensitivity":
        found = cls(int(flat["count"]))
        for kind, _, key in (name.partition(" ") for name in flat if name != "count"):
            getattr(found, kind)[key] = flat[f"{kind} {key}"]
        return found


def add_to(sums: dict[str, Tensor], key: str, value: Tensor) -> None:
    sums[key] = sums.get(key, 0) + value.to(HOST)


def append_to(tokens: dict[str, Tensor], key: str, value: Tensor) -> None:
    tokens[key] = torch.cat([tokens.get(key, torch.empty(0)), value.to(HOST)])
