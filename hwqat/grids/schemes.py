"""The quantization schemes, as data. `reference` has their arithmetic."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from hwqat.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """Weights as codes times a scale for each group, and optionally 8-bit activations, scaled by token.

    A backend should match on `name`, and offer no kernels for a name that it does not know.
    """

    name: str
    weight_bits: int
    group_size: int | None
    """How many neighbours in a weight's row share a scale. None: the whole row."""
    activations: Literal["asymmetric", "symmetric", "fp8"] | None = None
    """The first two are int8. None leaves them in float."""
    scale_dtype: torch.dtype = torch.float32
    """Weight scales are rounded to this, the dtype that they are saved in, before codes are taken."""
    codes: Literal["int", "float"] = "int"
    """Float codes are E4M3 at 8 bits and E2M1 at 4."""
    scales: Literal["range", "ggml", "e4m3", "e8m0"] = "range"
    """How a scale follows from its group: as in torchao, llama.cpp, NVFP4 or MXFP4."""
    symmetric: bool = True
    """If not, each group of weights also has an integer zero point, and the name ends in -asym."""

    @property
    def is_standard(self) -> bool:
        """Whether a published format fixes its groups and scales, and leaves no room for zero points."""
        return self.scales != "range" or self.codes == "float"

    @property
    def is_fp4(self) -> bool:
        return self.codes == "float" and self.weight_bits == 4

    def __str__(self) -> str:
        return f"{self.name}, group {self.group_size}" if self.group_size else self.name


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme(name="w4a8", weight_bits=4, group_size=32, activations="asymmetric"),
        Scheme(name="w8a8", weight_bits=8, group_size=None, activations="symmetric"),
        Scheme(name="w8a16", weight_bits=8, group_size=None),
        Scheme(name="w4a16", weight_bits=4, group_size=32),
        Scheme(name="w3a16", weight_bits=3, group_size=32),
        Scheme(name="w2a16", weight_bits=2, group_size=32),
        Scheme(name="q4_0", weight_bits=4, group_size=32, scales="ggml"),
        Scheme(name="q8_0", weight_bits=8, group_size=32, scales="ggml"),
        Scheme(name="fp8", weight_bits=8, group_size=None, activations="fp8", codes="float"),
        Scheme(name="nvfp4", weight_bits=4, group_size=16, codes="float", scales="e4m3"),
        Scheme(name="mxfp4", weight_bits=4, group_size=32, codes="float", scales="e8m0"),
    )
}
ASYMMETRIC = "-asym"


def make_scheme(name: str, group_size: int | None = None, scale_dtype: torch.dtype = torch.float32) -> Scheme:
    """`scale_dtype` is the model's. A format that prescribes its scales overrides it."""
    scheme = SCHEMES[name.removesuffix(ASYMMETRIC)]
    if scheme.is_standard and group_size not in (None, scheme.group_size):
        raise UserError(f"{scheme.name} fixes its own groups, so quant.group_size={group_size} cannot apply.")
    if scheme.is_standard and name != scheme.name:
        raise UserError(f"{scheme.name} has no zero points, so its weights cannot be asymmetric.")
    own_dtype = {"ggml": torch.float16, "e4m3": torch.bfloat16, "e8m0": torch.bfloat16}
    return replace(
        scheme,
        name=name,
        group_size=group_size or scheme.group_size,
        scale_dtype=own_dtype.get(scheme.scales, scale_dtype),
        symmetric=name == scheme.name,
    )
