"""How a packed layer rounds its input: in one launch with Triton, and in some twenty without."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hwqat.plugin import QuantizedActivations, Scheme, fake_quantize_activations, quantize_activations


@dataclass(frozen=True)
class InputRounding:
    values: Callable[[Tensor], Tensor]
    codes: Callable[[Tensor], QuantizedActivations]

    @classmethod
    def of(cls, scheme: Scheme, dtype: torch.dtype, in_triton: bool) -> "InputRounding":
        if not in_triton:
            values = partial(fake_quantize_activations, scheme=scheme, dtype=dtype)
            return cls(values, partial(quantize_activations, scheme=scheme))
        from hwqat_gpu import triton_kernel

        form: dict[str, Any] = {"bits": 8, "asymmetric": scheme.activations == "asymmetric"}
        return cls(
            partial(triton_kernel.fake_quantize, dtype=dtype, **form),
            lambda x: QuantizedActivations(*triton_kernel.quantize(x, **form)),
        )
