"""How compressed-tensors describes and stores a quantized layer."""

from typing import Any

import torch
from compressed_tensors.compressors.mx_utils import compress_mx_scale, decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from torch import Tensor

from hwqat.grids.floats import NVFP4_GLOBAL_SCALE
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import grid_of, plain_name
from hwqat.grids.tensors import QuantizedWeight
from hwqat.models.structure import Role

EXPERTS = r"re:.*experts\.\d+\.\w+$"  # transformers finds their group by the word in this pattern
_TWO_SCALES = {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
_INT8 = {"type": "int", "num_bits": 8, "symmetric": True, "dynamic": True, "strategy": "token"}
_E8M0 = {"scale_dtype": "torch.uint8"}
_SQUARES = {"strategy": "block", "block_structure": [128, 128], "group_size": None}
_FP4_GROUPS = _INT8 | {"type": "float", "num_bits": 4, "strategy": "group"}
_FP8_GROUPS = _FP4_GROUPS | {"num_bits": 8, "group_size": 128}
_NVFP4_GROUPS = _FP4_GROUPS | _TWO_SCALES | {"group_size": 16, "dynamic": "local"}
KV_CACHE = _INT8 | {"type": "float", "dynamic": False, "strategy": "attn_head"}
INPUT_SCALE, CACHE_SCALES = "input_global_scale", ("k_scale", "v_scale")
# For each scheme: its format, what its weights' description gains, and its activations' description.
LAYOUTS: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    **{f"w{bits}a16": ("pack-quantized", {}, None) for bits in (2, 3, 4, 5, 6, 8)},
    **dict.fromkeys(("q4_0", "q8_0"), ("pack-quantized", {}, None)),
    "w4a8": ("pack-quantized", {}, _INT8 | {"symmetric": False}),
    "w8a8": ("int-quantized", {}, _INT8),
    "fp8": ("float-quantized", {}, _INT8 | {"type": "float"}),
    "nvfp4": ("nvfp4-pack-quantized", _TWO_SCALES, None),
    "mxfp4": ("mxfp4-pack-quantized", _E8M0, None),
    "nvfp4-w4a4": ("nvfp4-pack-quantized", _TWO_SCALES, _NVFP4_GROUPS),
    "mxfp4-w4a4": ("mxfp4-pack-quantized", _E8M0, _FP4_GROUPS | _E8M0 | {"group_size": 32}),
    "fp8-block": ("float-quantized", _SQUARES, _FP8_GROUPS),
}


def layout(scheme: Scheme, role: Role) -> str:
    # No embedding loads packed.
    return "naive-quantized" if role == "embedding" else LAYOUTS[plain_name(scheme)][0]


def config_group(scheme: Scheme, role: Role, targets: list[str]) -> dict[str, Any]:
    (_, more, activations), size = LAYOUTS[plain_name(scheme)], scheme.group_size
    weights = {"type": scheme.codes, "num_bits": scheme.weight_bits, "symmetric": scheme.symmetric}
    weights |= {"dynamic": False, "strategy": "group" if size else "channel"}
    weights |= ({"group_size": size} if size else {}) | more
    group = {"targets": targets, "format": layout(scheme, role), "weights": weights}
    return group | ({"input_activations": activations} if activations else {})


def layer_tensors(weight: QuantizedWeight, scheme: Scheme, role: Role = "linear") -> dict[str, Tensor]:
    codes, scales, zero_points = weight.codes, weight.scales, weight.zero_points
    match layout(scheme, role):
        case "nvfp4-pack-quantized":
            return {
                "weight_packed": pack_fp4_to_uint8(codes),
                "weight_scale": (scales * NVFP4_GLOBAL_SCALE).to(torch.float8_e4m3fn),
                "weight_global_scale": torch.tensor([NVFP4_GLOBAL_SCALE]),
            }
        case "mxfp4-pack-quantized":
            exponents = compress_mx_scale(scales.float(), torch.uint8)
            return {"weight_packed": pack_fp4_to_uint8(codes), "weight_scale": exponents}
        case "float-quantized":
            shared = scales[:: grid_of(scheme).rows_together]
            return {"weight": codes.to(torch.float8_e4m3fn), "weight_scale": shared}
        case "pack-quantized":
            words = pack_to_int32(codes, scheme.weight_bits)
            tensors = {"weight_packed": words, "weight_shape": torch.tensor(codes.shape)}
            if zero_points is not None:
                zero_points = pack_to_int32(zero_points, scheme.weight_bits, packed_dim=0)
        case _:
            tensors = {"weight": codes}
    tensors["weight_scale"] = scales
    return tensors if zero_points is None else tensors | {"weight_zero_point": zero_points}


def read_tensors(state: Any, name: str, scheme: Scheme) -> QuantizedWeight:
    """Read the quantized weight of the layer `name`. It is the reverse of `layer_tensors`."""
    key, form = f"{name}.weight", layout(scheme, "linear")
    scales, packed, zero_points = (state.get(f"{key}_{part}") for part in ("scale", "packed", "zero_point"))
    if packed is None:
        codes = state[key].to(grid_of(scheme).code_dtype)
        scales = scales.repeat_interleave(grid_of(scheme).rows_together, 0)[: len(codes)]
    elif form == "pack-quantized":
        codes = unpack_from_int32(packed, scheme.weight_bits, torch.Size(state[f"{key}_shape"].tolist()))
        if zero_points is not None:
            zero_points = unpack_from_int32(zero_points, scheme.weight_bits, scales.shape, packed_dim=0)
    else:
        codes, whole = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1]), f"{key}_global_scale"
        scales = scales.float() / state[whole] if whole in state else decompress_mx_scale(scales)
    return QuantizedWeight(codes, scales.to(scheme.scale_dtype), zero_points)
