"""The cuda and xpu plugins on the simulated device.

torch reserves both names, so the devices are `simcuda` and `simxpu`, and each plugin is handed the
simulated device's module in place of torch's. The Triton kernels run under Triton's interpreter.
The matmuls keep the checks and packing of aten's CUDA kernels and of intel/torch-xpu-ops.
"""

from functools import cache

import torch
from torch import Tensor

from hwqat_simulated.device import SimulatedDevice
from hwqat_simulated.limits import nibbles, require, require_byte_matrix, tiled_int4_mm, tiled_int4pack
from hwqat_simulated.overlay import simulate
from hwqat_simulated.triton_interpreter import interpret_triton


@cache
def cuda() -> object:
    from hwqat_cuda import plugin

    device = SimulatedDevice("simcuda", "NVIDIA A100", major=8, minor=0, is_integrated=0)
    device.implement("_convert_weight_to_int4pack", _cuda_int4pack)
    device.implement("_weight_int4pack_mm", _cuda_int4_mm)
    device.implement("_int_mm", _cuda_int8_mm)
    interpret_triton(device)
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
    interpret_triton(device)
    vars(plugin)["xpu"] = device.module
    return simulate(plugin, device)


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
