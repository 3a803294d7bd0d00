"""The compiled kernels of `fake_quantize.c`, on tensors, and the library that holds all the C."""

import ctypes
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from hwqat.plugin import QuantKernels, Scheme

LIBRARY = Path(__file__).with_name("libkernels.so")
INSTRUCTION_SETS = ("portable", "avx2", "avx512")
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("in", "out", "steps", "scales")),
        *((name, ctypes.c_int64) for name in ("groups", "size")),
        *((name, ctypes.c_int32) for name in ("in_type", "out_type", "scale_type", "bits", "asymmetric")),
    )


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(LIBRARY))


def instruction_sets() -> tuple[str, ...]:
    """Those that this CPU runs, the best last. Raises OSError if the library was not built."""
    return INSTRUCTION_SETS[: library().hwqat_best_isa() + 1]


def kernels(scheme: Scheme, dtype: torch.dtype, instruction_set: str) -> QuantKernels:
    run = partial(_fake_quantize, dtype=dtype, isa=instruction_sets().index(instruction_set))
    weight = partial(
        run, bits=scheme.weight_bits, group_size=scheme.group_size, scale_dtype=scheme.scale_dtype
    )
    activations = partial(run, bits=8, asymmetric=scheme.activations == "asymmetric")
    return QuantKernels(
        name=f"native {instruction_set}",
        fake_quantize_weight=weight if scheme.scales == "range" else None,
        fake_quantize_on_grid=weight,
        fake_quantize_activations=activations if scheme.activations else None,
    )


def _fake_quantize(
    x: Tensor,
    *grid: Tensor,
    dtype: torch.dtype,
    isa: int,
    bits: int,
    group_size: int | None = None,
    scale_dtype: torch.dtype = torch.float32,
    asymmetric: bool = False,
) -> Tensor:
    x = (x if x.dtype == torch.bfloat16 else x.float()).contiguous()
    size = group_size or x.shape[-1]
    if x.shape[-1] % size:
        raise ValueError(f"groups of {size} do not divide a width of {x.shape[-1]}")
    out = torch.empty_like(x, dtype=dtype)
    types = TYPES[x.dtype], TYPES[dtype], TYPES[scale_dtype]
    if any(
        part.dtype != torch.float32 or not part.is_contiguous() or part.numel() * size != x.numel()
        for part in grid
    ):
        raise ValueError("steps and scales should be contiguous fp32, with one value for each group")
    steps, scales = (part.data_ptr() for part in grid) if grid else (None, None)
    job = _Job(x.data_ptr(), out.data_ptr(), steps, scales, x.numel() // size, size, *types, bits, asymmetric)
    library().hwqat_fake_quantize(ctypes.byref(job), isa, torch.get_num_threads())
    return out
