"""The mps plugin on the simulated device.

torch reserves the name, so the device is `simmps`. Its module has only the functions that `torch.mps` has,
with their signatures. The int4 matmul keeps the checks of aten's `mps/operations/Quantized.mm`.
"""

from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor

from hwqat_simulated.device import SimulatedDevice
from hwqat_simulated.limits import nibbles, require
from hwqat_simulated.mps_missing import MISSING
from hwqat_simulated.overlay import simulate

FP8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu


@cache
def mps() -> object:
    from hwqat_mps import plugin

    device = SimulatedDevice("simmps", "Apple M3", missing_ops=MISSING, missing_dtypes=FP8)
    device.implement("_convert_weight_to_int4pack", _int4pack)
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


def _int4pack(pairs: Tensor, inner_tiles: int) -> Tensor:
    require(pairs.dim() == 2 and pairs.dtype == torch.uint8, "the weight is 2-D uint8")
    require(inner_tiles in (2, 4, 8), "innerKTiles is 2, 4 or 8")
    rows, width = len(pairs), pairs.shape[1] * 2
    # The real one would write past the end of its result.
    require(rows % 8 == width % (16 * inner_tiles) == 0, "the weight is made of whole tiles")
    even_column_low = (pairs >> 4 | pairs << 4).contiguous()
    return even_column_low.view(torch.int32).reshape(rows // 8, -1, 32, inner_tiles // 2)


def _int4_mm(x: Tensor, words: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    require(x.dtype in (torch.float32, torch.float16, torch.bfloat16), "x is fp32, fp16 or bf16")
    require(x.dim() == 2 and x.is_contiguous(), "x is contiguous and 2-D")
    require(
        words.dim() == 4 and words.dtype == torch.int32 and words.is_contiguous(), "the weight is 4-D int32"
    )
    require(group_size in (32, 64, 128, 256), "the group size is 32, 64, 128 or 256")
    rows, groups = len(words) * 8, x.shape[1] // group_size
    require(scales_and_zeros.shape == (groups, rows, 2), "scales and zeros are (K / g, N, 2)")
    # The real one would read their bytes as if they were.
    require(
        scales_and_zeros.dtype == x.dtype and scales_and_zeros.is_contiguous(),
        "they are contiguous and like x",
    )
    scales, zeros = scales_and_zeros.float().permute(2, 1, 0).unsqueeze(-1)
    weight = (nibbles(words.reshape(rows, -1)).reshape(rows, groups, group_size) - 8) * scales + zeros
    return torch.mm(x.float(), weight.flatten(1).T).to(x.dtype)
