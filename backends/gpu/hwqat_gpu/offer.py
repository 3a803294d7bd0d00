"""Putting the Triton kernels and a vendor's packed matmul together into one answer."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from hwqat.plugin import QuantizedWeight, QuantKernels, Scheme

SCHEMES = ("w4a8", "w4a16", "w8a8")
MAX_GROUP = 32768  # a group is held in one program's registers

Packer = Callable[[QuantizedWeight, Scheme], Callable[[Tensor], Tensor]]


def offer(scheme: Scheme, in_features: int, dtype: torch.dtype, packer: Packer | None) -> QuantKernels | None:
    if scheme.name not in SCHEMES:
        return None
    names, note = [], ""
    weight = activations = None
    if find_spec("triton"):
        from hwqat_gpu.triton_kernel import fake_quantize

        if (scheme.group_size or in_features) <= MAX_GROUP:
            weight = partial(
                fake_quantize,
                dtype=dtype,
                bits=scheme.weight_bits,
                group_size=scheme.group_size,
                scale_dtype=scheme.scale_dtype,
            )
            names.append("Triton")
        if scheme.activations and in_features <= MAX_GROUP:
            asymmetric = scheme.activations == "asymmetric"
            activations = partial(fake_quantize, dtype=dtype, bits=8, asymmetric=asymmetric)
    else:
        note = "Triton is not installed, so training runs on the reference kernels."
    if packer:
        names.append(f"packed int{scheme.weight_bits}")
    return QuantKernels(
        name=" + ".join(names) or "reference",
        fake_quantize_weight=weight,
        fake_quantize_activations=activations,
        packed_linear=partial(packer, scheme=scheme) if packer else None,  # type: ignore[call-arg]
        note=note,
    )
