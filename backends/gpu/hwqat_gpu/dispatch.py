"""Putting the Triton kernels and a vendor's packed matmul together into one answer."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from hwqat.plugin import (
    QuantizedActivations,
    QuantizedWeight,
    QuantKernels,
    Scheme,
    SolverKernels,
    int8_input_gradient,
    int8_weight_gradient,
)
from hwqat_gpu import int8
from hwqat_gpu.input_rounding import InputRounding

# The sizes of the values in each codebook of vectors.
VECTOR_VALUES = {
    **dict.fromkeys(("iq1_s", "iq1_m"), (1, 7, 9)),
    **dict.fromkeys(("iq2_xxs", "iq2_xs", "iq2_s"), (8, 25, 43)),
    "iq3_xxs": (4, 12, 20, 28, 36, 44, 52, 62),
    "iq3_s": (1, 3, 5, 7, 9, 11, 13, 15),
}
SCHEMES = (
    *("w4a8", "w8a8", "w8a16", "w6a16", "w5a16", "w4a16", "w3a16", "w2a16"),
    *("q4_0", "q5_0", "q8_0", "q4_1", "q5_1", "iq4_nl", "iq4_xs", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
    *("mlx2", "mlx3", "mlx4", "mlx5", "mlx6", "mlx8"),
    *("fp8", "fp8-block", "nvfp4", "nvfp4-w4a4", "mxfp4", "mxfp4-w4a4"),
    *VECTOR_VALUES,
)
IQ4_VALUES = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
MAX_GROUP = 32768  # a group is held in one program's registers
# Each group's sum is shifted, converted and scaled outside the tensor cores, at a sixteenth of their bf16
# rate on an A100. By that count, not by a measurement, shorter groups would lose more than int8 gains.
MIN_GROUP_AGAINST_BF16 = 128

Packer = Callable[[QuantizedWeight, InputRounding], Callable[[Tensor], Tensor]]


def offer(
    scheme: Scheme,
    in_features: int,
    dtype: torch.dtype,
    packer: Packer | None,
    has_bf16: bool,
    has_int8: bool = False,
) -> QuantKernels | None:
    """Return a GPU's kernels. `has_bf16` and `has_int8` say which matrices its tensor cores multiply.

    A vendor's `packer` comes before the packed matmul in Triton.
    """
    if scheme.name not in SCHEMES:
        return None
    names, note, has_int8 = [], "", has_int8 and scheme.activations in ("symmetric", "asymmetric")
    kernels: dict[str, Any] = {}
    if not find_spec("triton"):
        note = "Triton is not installed, so training runs on the reference kernels."
    elif (scheme.group_size or in_features) <= MAX_GROUP:
        is_float = scheme.codes == "float"
        form = scheme, in_features, dtype, has_bf16, has_int8
        kernels = _float_kernels(scheme, dtype) if is_float else _triton_kernels(*form)
        names.append("Triton")
    if has_int8:
        kernels["int8_input_gradient"] = partial(int8_input_gradient, scheme=scheme, matmul=int8.matmul)
        kernels["int8_weight_gradient"] = partial(int8_weight_gradient, matmul=int8.matmul)
    if packer:
        inputs = InputRounding.of(scheme, dtype, in_triton="quantize_activations" in kernels)
        kernels["packed_linear"] = lambda weight: packer(weight, inputs)
        names.append(f"packed int{scheme.weight_bits}")
    return QuantKernels(name=" + ".join(names) or "reference", note=note, **kernels)


def solver_kernels(has_bf16: bool) -> SolverKernels | None:
    """Return calibration's kernels. Without bf16 matrix units, torch's fp32 matmul adds the products."""
    if not find_spec("triton"):
        return None
    from hwqat_gpu import triton_solver, triton_vectors

    return SolverKernels(
        name="Triton",
        add_products=triton_solver.add_products if has_bf16 else None,
        residual_sums=triton_solver.residual_sums,
        round_columns=triton_solver.round_columns,
        round_vectors=triton_vectors.round_vectors,
    )


def _float_kernels(scheme: Scheme, dtype: torch.dtype) -> dict[str, Any]:
    from hwqat_gpu import triton_codes, triton_floats

    in_groups = partial(triton_floats.fake_quantize_groups, scheme=scheme, dtype=dtype)
    return {
        "dequantize": partial(triton_codes.expand, dtype=dtype),
        "quantize_on_grid": partial(triton_floats.on_grid, scheme=scheme),
        "quantize_activations": triton_floats.quantize_tokens if scheme.activations else None,
        "fake_quantize_groups": in_groups if scheme.input_groups else None,
    }


def _triton_kernels(
    scheme: Scheme, in_features: int, dtype: torch.dtype, has_bf16: bool, has_int8: bool
) -> dict[str, Any]:
    from hwqat_gpu import triton_blocks, triton_codes, triton_kernel, triton_packed

    asymmetric = scheme.activations == "asymmetric"
    bits, scale_dtype, levels = scheme.weight_bits, scheme.scale_dtype, _levels(scheme)

    def quantize_weight(weight: Tensor) -> QuantizedWeight:
        form = {"bits": bits, "group_size": scheme.group_size, "scale_dtype": scale_dtype}
        codes, scales, _ = triton_kernel.quantize(weight, **form)
        return QuantizedWeight(codes, scales.to(scale_dtype))

    def on_grid(weight: Tensor, steps: Tensor, scales: Tensor) -> QuantizedWeight:
        return QuantizedWeight(triton_codes.on_grid(weight, steps, None, levels), scales.to(scale_dtype))

    def product(x: QuantizedActivations, weight: QuantizedWeight) -> Tensor:
        operands = x.codes, x.scales, x.zero_points, weight.codes, weight.scales.float()
        return triton_codes.product(*operands, asymmetric, dtype)

    kernels: dict[str, Any] = {
        "scale_gradient": triton_codes.group_sums,
        "dequantize": partial(triton_codes.expand, dtype=dtype),
    }
    if not scheme.symmetric:
        kernels["quantize_with_offsets"] = partial(triton_codes.on_grid, levels=levels)
    elif scheme.codes != "vectors":
        kernels["quantize_on_grid"] = on_grid
    if scheme.scales == "range":
        kernels["quantize_weight"] = quantize_weight
    if scheme.scales == "ggml":
        kernels["fake_quantize_blocks"] = partial(triton_blocks.fake_quantize, dtype=dtype)
    if scheme.name in triton_blocks.MULTIPLE_BITS:
        kernels["storable_scales"] = storable = partial(triton_blocks.storable, scheme=scheme)
        kernels["storable_offsets"] = None if scheme.symmetric else storable
    if has_bf16 and not scheme.activations:
        kernels["packed_linear"] = partial(triton_packed.pack, levels=levels)
    if scheme.activations and in_features <= MAX_GROUP:
        kernels["quantize_activations"] = InputRounding.of(scheme, dtype, in_triton=True).codes
    if has_int8 and (dtype == torch.float32 or (scheme.group_size or in_features) >= MIN_GROUP_AGAINST_BF16):
        kernels["integer_product"] = product
    return kernels


def _levels(scheme: Scheme) -> tuple[float, ...]:
    if scheme.codes == "table":
        return IQ4_VALUES
    if sizes := VECTOR_VALUES.get(scheme.name):
        return (*(-size for size in reversed(sizes)), *sizes)
    count = 2**scheme.weight_bits
    return tuple(range(-count // 2, count // 2) if scheme.symmetric else range(count))
