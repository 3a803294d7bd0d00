"""The mps plugin on the simulated device.

torch reserves the name, so the device is `simmps`. Its module has only the functions that `torch.mps` has,
with their signatures. The int4 matmul keeps the checks of aten's `mps/operations/Quantized.mm`.
"""

from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor

from hwqat_simulated.device import SimulatedDevice
from hwqat_simulated.limits import require, tiled_int4_mm, tiled_int4pack
from hwqat_simulated.mps_missing import MISSING
from hwqat_simulated.overlay import simulate

FP8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu


@cache
def mps() -> object:
    from hwqat_mps import plugin

    device = SimulatedDevice("simmps", "Apple M3", missing_ops=MISSING, missing_dtypes=FP8)
    device.implement("_convert_weight_to_int4pack", tiled_int4pack)
    device.implement("_weight_int4pack_mm", _int4_mm)
    module, total = device.module, device.module.mem_get_info()[1]
    vars(module).update(
        set_device=None,
        synchronize=lambda: None,
        current_allocated_memory=lambda: module.memory.allocated,
        driver_allocated_memory=lambda: module.memory.allocated,
        recommended_max_memory=lambda: total,
    )
    metal = SimpleNamespace(
        is_available=module.is_available,
        get_name=module.get_device_name,
        is_macos_or_newer=lambda major, minor: (major, minor) <= (15, 0),
    )
    vars(plugin).update(mps=module, accelerator=module, metal=metal)
    return simulate(plugin, device)


def _int4_mm(x: Tensor, words: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    require(x.dtype in (torch.float32, torch.float16, torch.bfloat16), "x is fp32, fp16 or bf16")
    require(words.is_contiguous(), "the weight is contiguous")
    return tiled_int4_mm(x, words, group_size, scales_and_zeros, torch.float32)
