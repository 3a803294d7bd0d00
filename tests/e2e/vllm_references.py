"""vLLM's own rounding of activations, as a program: it replaces a file's tensors by their rounded values.

It runs alone because vLLM's code for MXFP4 is in Triton, whose interpreter must be on from the start.
"""

import sys
from types import SimpleNamespace

import torch
import triton
import vllm.triton_utils
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

vars(vllm.triton_utils).update(triton=triton, tl=triton.language)  # without a GPU it has placeholders
triton.language.tensor.floor = lambda x: triton.language.floor(x)  # the interpreter lacks this method


def rounded(x, stored, keys, heads):
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils import mxfp4_utils, nvfp4_emulation_utils
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    packed, exponents, _ = mxfp4_utils.downcast_to_mxfp(x.bfloat16(), -1)
    groups = SimpleNamespace(group_size=128, use_ue8m0=False, column_major_scales=False)
    codes, scales = QuantFP8._quantize_group_native(groups, x)
    shape = GroupShape(-1, keys.shape[1] // len(heads))
    by_head = SimpleNamespace(is_group_quant=False, static=True, group_shape=shape, num_token_padding=None)
    cached = QuantFP8.forward_native(by_head, keys, heads)[0]
    return {
        "nvfp4-w4a4": [nvfp4_emulation_utils.ref_nvfp4_quant_dequant(x, one, 16) for one in stored],
        "mxfp4-w4a4": unpack_fp4_from_uint8(packed, *x.shape).float()
        * torch.exp2(exponents - 127.0).repeat_interleave(32, 1),
        "fp8-block": codes.float() * scales.repeat_interleave(128, 1),
        "cache": cached.float() * heads.repeat_interleave(shape.col),
    }


if __name__ == "__main__":
    torch.save(rounded(*torch.load(sys.argv[1])), sys.argv[1])
