"""The description of a quantization scheme, as backends see it."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """Weights as codes times a scale for each group, and optionally rounded activations.

    A backend should match on `name`, and offer no kernels for a name that it does not know.
    """

    name: str
    weight_bits: int
    group_size: int | None
    """How many neighbours in a weight's row share a scale. None: the whole row."""
    activations: Literal["asymmetric", "symmetric", "fp8"] | None = None
    """8 bits with a scale for each token. The first two are int8. None leaves them to `input_groups`."""
    scale_dtype: torch.dtype = torch.float32
    """Weight scales are rounded to this, the dtype that they are saved in, before codes are taken."""
    codes: str = "int"
    """`int`; `float`, which is E4M3 at 8 bits and E2M1 at 4; int8 values from a `table`; or `vectors` of
    such values, 4 or 8 of which are chosen together."""
    scales: str = "range"
    """How a scale follows from its group: `range` as in torchao, `ggml`, `mlx`, FP4's `e4m3` or `e8m0`,
    or `blocks`, where 128 rows share a power of two."""
    symmetric: bool = True
    """If not, each group also has a float offset, or under a name in -asym an integer zero point."""
    input_groups: Literal["nvfp4", "mxfp4", "fp8"] | None = None
    """The format of activations that have a scale for each `group_size` values. They are rounded before a
    product gets them, so to a product they are floats."""

    @property
    def is_fp4(self) -> bool:
        return self.codes == "float" and self.weight_bits == 4

    def __str__(self) -> str:
        return f"{self.name}, group {self.group_size}" if self.group_size else self.name
