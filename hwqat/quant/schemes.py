"""The quantization schemes, as data. `reference` has their arithmetic."""

from dataclasses import dataclass, replace
from typing import Literal

import torch


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """Symmetric integer weights, and optionally int8 activations with a scale for each token.

    A backend should match on `name`, and offer no kernels for a name that it does not know.
    """

    name: str
    weight_bits: int
    group_size: int | None
    """How many neighbours in a weight's row share a scale. None: the whole row."""
    activations: Literal["asymmetric", "symmetric"] | None
    """None leaves them in float."""
    scale_dtype: torch.dtype = torch.float32
    """Weight scales are rounded to this, the dtype that they are saved in, before codes are taken."""

    def __str__(self) -> str:
        return f"{self.name}, group {self.group_size}" if self.group_size else self.name


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme(name="w4a8", weight_bits=4, group_size=32, activations="asymmetric"),
        Scheme(name="w4a16", weight_bits=4, group_size=32, activations=None),
        Scheme(name="w8a8", weight_bits=8, group_size=None, activations="symmetric"),
    )
}


def make_scheme(name: str, group_size: int | None = None, scale_dtype: torch.dtype = torch.float32) -> Scheme:
    scheme = SCHEMES[name]
    return replace(scheme, group_size=group_size or scheme.group_size, scale_dtype=scale_dtype)
