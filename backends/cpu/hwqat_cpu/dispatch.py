"""Which of the native kernels a run gets: those that beat torch's own on this CPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hwqat.plugin import ModelKernels, QuantKernels, Scheme, SolverKernels
from hwqat_cpu import layers, rounded_product, small_floats, solver, vectors
from hwqat_cpu.attention import Rotary, attention
from hwqat_cpu.decoder import decoder
from hwqat_cpu.float_matmul import native_matmul, onednn_matmul
from hwqat_cpu.library import Library, has_feature, libraries
from hwqat_cpu.matmuls import MAX_GROUP, Matmuls
from hwqat_cpu.packed import PackedLayer
from hwqat_cpu.quantize import Quantizer

SCHEMES = (
    *("w4a8", "w8a8", "w8a16", "w6a16", "w5a16", "w4a16", "w3a16", "w2a16"),
    *("q4_0", "q5_0", "q8_0", "q3_k", "q6_k", "iq4_nl", "iq4_xs"),
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"),
)
WITH_OFFSETS = ("q4_1", "q5_1", "q2_k", "q4_k", "q5_k", "mlx2", "mlx3", "mlx4", "mlx5", "mlx6", "mlx8")
INTEGER_MATMULS = "integer_product", "int8_input_gradient", "int8_weight_gradient"
FLOAT_MATMULS = "input_gradient", "weight_gradient", "rounded_gradient"
MODEL_MATMULS = "attention", "int8_linear", "int8_matmul"
AVX2 = "avx2", "avxvnni"
X86 = *AVX2, "avx512"
NOT_BUILT = "The native CPU kernels were not built, so the reference runs. Reinstall with a C compiler."

Matmul = Callable[[Tensor, Tensor], Tensor]


def quant_kernels(scheme: Scheme, width: int, dtype: torch.dtype, matmul: Matmul) -> QuantKernels | None:
    if scheme.name not in SCHEMES + WITH_OFFSETS + small_floats.SCHEMES:
        return None
    if not libraries():
        return QuantKernels(name="reference", note=NOT_BUILT)
    kernels = partial(all_quant_kernels, scheme=scheme, width=width, dtype=dtype, matmul=matmul)
    slower: dict[str, Any] = dict.fromkeys(() if _multiplies_integers(dtype) else INTEGER_MATMULS)
    slower |= dict.fromkeys(() if _multiplies_floats(dtype) else FLOAT_MATMULS)
    # AVX-512's float matmul has been timed only on the gradients.
    weight_only = dtype == torch.float32 and libraries()[-1].instruction_set in AVX2
    always_packed = _multiplies_integers(dtype) if scheme.activations else weight_only
    best = kernels(libraries()[-1], always_packed=always_packed)
    return replace(best, **slower, variants=tuple(map(kernels, libraries())))


def model_kernels(dtype: torch.dtype) -> ModelKernels | None:
    if not libraries():
        return None
    every = tuple(map(all_model_kernels, libraries()))
    slower: dict[str, Any] = dict.fromkeys(() if _multiplies_floats(dtype) else MODEL_MATMULS)
    return replace(every[-1], **slower, variants=every)


def solver_kernels() -> SolverKernels | None:
    if not libraries():
        return None
    every = tuple(map(all_solver_kernels, libraries()))
    best = every[-1] if _multiplies_integers(torch.float32) else replace(every[-1], add_products=None)
    return replace(best, variants=every)


def int16_matmul(exact: Matmul) -> Matmul | None:
    """Return a matmul in int16 that leaves small products to `exact`, if this CPU gains by it."""

    def matmul(a: Tensor, b: Tensor) -> Tensor:
        return (
            rounded_product.int16_matmul(libraries()[-1], a, b)
            if rounded_product.int16_pays(a, b)
            else exact(a, b)
        )

    return matmul if _has_int16() else None


def amd_matmul() -> Matmul | None:
    """Return the best fp32 matmul on AMD. oneDNN beats MKL only with AVX-512, which MKL leaves unused."""
    if libraries() and libraries()[-1].instruction_set in AVX2:
        return partial(native_matmul, libraries()[-1])
    return onednn_matmul if has_feature("avx512_f") and torch.backends.mkldnn.is_available() else None


def all_quant_kernels(
    library: Library,
    scheme: Scheme,
    width: int,
    dtype: torch.dtype,
    matmul: Matmul,
    always_packed: bool = True,
) -> QuantKernels:
    if scheme.name in small_floats.SCHEMES:
        return _float_kernels(library, scheme, dtype, matmul, always_packed and dtype == torch.float32)
    quantizer, group = Quantizer(library, scheme, dtype), scheme.group_size or width
    by_range, in_lines = scheme.scales == "range", group % 8 == 0 and group <= MAX_GROUP
    integer, in_fp32 = scheme.activations is not None, dtype == torch.float32
    always_packed &= integer or in_fp32
    rounds_codes = group == width or group % 16 == 0
    packer = partial(PackedLayer, quantizer=quantizer, matmul=matmul, always_packed=always_packed)
    matmuls, on_grid = (
        Matmuls(library, scheme, dtype),
        {"int": quantizer.on_grid, "table": quantizer.on_codebook},
    )
    for_all = QuantKernels(
        name=library.name,
        dequantize=quantizer.dequantize,
        scale_gradient=quantizer.scale_gradient,
        fake_quantize_blocks=quantizer.fake_blocks if scheme.scales == "ggml" else None,
    )
    if scheme.name in WITH_OFFSETS:
        return replace(for_all, quantize_with_offsets=quantizer.with_offsets)
    return replace(
        for_all,
        packed_linear=packer if in_lines else None,
        quantize_weight=quantizer.weight if by_range else None,
        quantize_on_grid=on_grid.get(scheme.codes),
        quantize_activations=quantizer.activations if integer else None,
        integer_product=matmuls.product if integer and in_lines else None,
        input_gradient=matmuls.input_gradient if in_fp32 else None,
        weight_gradient=matmuls.weight_gradient if in_fp32 and integer else None,
        rounded_gradient=partial(rounded_product.rounded_gradient, library) if rounds_codes else None,
        int8_input_gradient=matmuls.int8_input_gradient if integer else None,
        int8_weight_gradient=matmuls.int8_weight_gradient if integer else None,
    )


def _float_kernels(
    library: Library, scheme: Scheme, dtype: torch.dtype, matmul: Matmul, always_packed: bool
) -> QuantKernels:
    floats = small_floats.SmallFloats(library, scheme, dtype)
    packer = partial(floats.packed_fp4, matmul=matmul, always_packed=always_packed)
    return QuantKernels(
        name=library.name,
        quantize_on_grid=floats.on_grid,
        dequantize=floats.dequantize,
        quantize_activations=floats.activations if scheme.activations else None,
        fake_quantize_groups=floats.fake_groups if scheme.input_groups else None,
        packed_linear=packer if scheme.is_fp4 else None,
    )


def all_model_kernels(library: Library) -> ModelKernels:
    return ModelKernels(
        name=library.name,
        rms_norm=partial(layers.RmsNorm.apply, library),
        swiglu=partial(layers.Swiglu.apply, library),
        rotary=partial(Rotary.apply, library),
        attention=partial(attention, library),
        token_losses=partial(layers.token_losses, library),
        decoder=partial(decoder, library),
        int8_linear=partial(rounded_product.Int8Linear, library),
        int8_matmul=partial(rounded_product.int8_matmul, library),
    )


def all_solver_kernels(library: Library) -> SolverKernels:
    return SolverKernels(
        name=library.name,
        add_products=partial(rounded_product.add_products, library),
        residual_sums=partial(solver.residual_sums, library),
        round_columns=partial(solver.round_columns, library),
        round_vectors=partial(vectors.round_vectors, library),
    )


def _has_int16() -> bool:
    """Return whether products of int16 beat fp32. Arm has no instruction that adds them in pairs."""
    return bool(libraries()) and libraries()[-1].instruction_set in X86


def _multiplies_integers(dtype: torch.dtype) -> bool:
    """Return whether the C beats torch's float matmul. Plain C does not, nor AVX-512 beside AMX."""
    has_amx = dtype == torch.bfloat16 and has_feature("amx_bf16")
    return libraries()[-1].instruction_set != "portable" and not has_amx


def _multiplies_floats(dtype: torch.dtype) -> bool:
    """Return whether the C's float matmul wins. Not on Arm: a Mac's torch has Apple's matrix units."""
    return _multiplies_integers(dtype) and libraries()[-1].instruction_set in X86
