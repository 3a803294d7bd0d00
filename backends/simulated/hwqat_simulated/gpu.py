"""The cuda and xpu plugins on the simulated device.

torch reserves both names, so the devices are `simcuda` and `simxpu`, and each plugin is handed the
simulated device's module in place of torch's. The Triton kernels run under Triton's interpreter.
The matmuls keep the checks and packing of aten's CUDA kernels and of intel/torch-xpu-ops.
"""

import os
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from hwqat_simulated.device import SimulatedDevice
from hwqat_simulated.limits import nibbles, require, require_byte_matrix, tiled_int4_mm, tiled_int4pack
from hwqat_simulated.overlay import simulate

HELPERS = "clamp", "nearest", "store", "_round_to_bf16"  # the Triton functions that only kernels call


@cache
def cuda() -> object:
    from hwqat_cuda import plugin

    device = SimulatedDevice("simcuda", "NVIDIA A100", major=8, minor=0, is_integrated=0)
    device.implement("_convert_weight_to_int4pack", _cuda_int4pack)
    device.implement("_weight_int4pack_mm", _cuda_int4_mm)
    device.implement("_int_mm", _cuda_int8_mm)
    _interpret_triton(device)
    vars(plugin)["cuda"] = device.module
    return simulate(plugin, device)


@cache
def xpu() -> object:
    from hwqat_xpu import plugin

    device = SimulatedDevice(
        "simxpu", "Intel Arc A770", has_bfloat16_conversions=True, has_fp64=False, is_integrated_gpu=False
    )
    device.implement("_convert_weight_to_int4pack", _xpu_int4pack)
    device.implement("_weight_int4pack_mm_with_scales_and_zeros", _xpu_int4_mm)
    _interpret_triton(device)
    vars(plugin)["xpu"] = device.module
    return simulate(plugin, device)


def _interpret_triton(device: SimulatedDevice) -> None:
    if find_spec("triton"):
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
        from hwqat_gpu import triton_codes, triton_kernel

        launchers = {
            triton_kernel: ("fake_quantize", "quantize"),
            triton_codes: ("on_grid", "expand", "group_sums", "product"),
        }
        for module, names in launchers.items():
            vars(module).update({name: device.kernel(getattr(module, name)) for name in names})
        _spare_idle_work(triton_kernel, triton_codes)


def _spare_idle_work(*modules: ModuleType) -> None:
    """Leave out two things that take a third of the interpreter's time, and have no effect."""
    from triton.runtime.interpreter import interpreter_builder as builder

    # Outside its debug mode, it works out whether each integer overflows and then drops the answer.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    # At each call of a kernel's helper it patches the language again, which the launch has done already.
    for names in map(vars, modules):
        names.update({name: names[name].rewrite() for name in HELPERS if hasattr(names.get(name), "rewrite")})


def _cuda_int4pack(pairs: Tensor, inner_tiles: int) -> Tensor:
    require(pairs.is_contiguous(), "the weight is contiguous")
    return tiled_int4pack(pairs, inner_tiles)


def _cuda_int4_mm(x: Tensor, words: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    require(x.dtype == torch.bfloat16, "x is bf16")
    return tiled_int4_mm(x, words, group_size, scales_and_zeros, torch.bfloat16)


def _cuda_int8_mm(a: Tensor, b: Tensor) -> Tensor:
    require(len(a) > 16, "there are more than 16 rows")
    require(b.shape[0] % 8 == b.shape[1] % 8 == 0, "K and N are multiples of 8")
    return torch._int_mm(a, b)


def _xpu_int4pack(pairs: Tensor, inner_tiles: int) -> Tensor:
    require_byte_matrix(pairs, inner_tiles)
    require(pairs.shape[1] % 4 == 0, "K is a multiple of 8")
    return pairs.contiguous().view(torch.int32).clone()


def _xpu_int4_mm(x: Tensor, words: Tensor, group_size: int, scales: Tensor, zeros: Tensor) -> Tensor:
    require(x.dim() == 2 and x.is_floating_point() and x.is_contiguous(), "x is contiguous 2-D float")
    require(words.dim() == 2 and words.dtype == torch.int32, "the weight is 2-D int32")
    require(group_size > 1 and group_size % 32 == 0, "the group size is a multiple of 32")
    shape = x.shape[1] // group_size, len(words)
    require(scales.shape == zeros.shape == shape, "scales and zeros are (K / g, N)")
    require(zeros.dtype == torch.int8, "zeros are int8")
    codes = nibbles(words).reshape(len(words), -1, group_size) - zeros.T.unsqueeze(-1)
    return (x.float() @ (codes * scales.T.unsqueeze(-1)).flatten(1).float().T).to(x.dtype)
