import ast
import inspect
import os
import re
import zipfile

import pytest
import torch

from hwqat_simulated import npu, npu_operators
from hwqat_simulated.device_module import DeviceModule
from hwqat_simulated.npu_operators import npu_convert_weight_to_int4pack, npu_weight_quant_batchmatmul


@pytest.fixture(scope="module")
def wheel():
    if not os.environ.get("HWQAT_TORCH_NPU_WHEEL"):
        pytest.skip("HWQAT_TORCH_NPU_WHEEL does not name a torch-npu wheel")
    with zipfile.ZipFile(os.environ["HWQAT_TORCH_NPU_WHEEL"]) as archive:
        yield lambda path: archive.read(f"torch_npu/{path}").decode()


@pytest.mark.parametrize("operator", npu_operators.OPERATORS)
def test_operators_have_the_real_schemas(wheel, operator):
    declared = wheel("csrc/aten/npu_native_functions_by_codegen.yaml")
    schema = torch._C.parse_schema(re.search(rf"func: ({operator.__name__}\(.*)", declared)[1])
    real = [
        (a.name, a.kwarg_only, "Tensor" in str(a.type), a.default_value if a.has_default_value() else "none")
        for a in schema.arguments
    ]
    ours = [
        (
            p.name,
            p.kind == p.KEYWORD_ONLY,
            "Tensor" in str(p.annotation),
            "none" if p.default is p.empty else p.default,
        )
        for p in inspect.signature(operator).parameters.values()
    ]
    assert ours == real


def test_the_profiler_and_device_module_offer_only_what_the_real_ones_do(wheel):
    tree = ast.parse(wheel("profiler/profiler.py"))
    profile = next(node for node in tree.body if getattr(node, "name", "") == "profile")
    init = next(node for node in profile.body if getattr(node, "name", "") == "__init__")
    assert set(inspect.signature(npu.Profile).parameters) <= {arg.arg for arg in init.args.kwonlyargs}
    exported = set(re.findall(r"\w+", wheel("npu/__init__.py")))
    assert {name for name in vars(DeviceModule) if not name.startswith("_")} <= exported


def test_the_offset_is_added_and_packing_keeps_the_sign():
    codes = torch.arange(-8, 8, dtype=torch.int32).reshape(2, 8)
    x, scale = torch.eye(2).bfloat16(), torch.full((8,), 0.5).bfloat16()
    words = npu_convert_weight_to_int4pack(codes)
    assert words[1].item() == 0x76543210
    y = npu_weight_quant_batchmatmul(x, words, scale, torch.full_like(scale, 3))
    assert torch.equal(y.float(), (codes + 3) / 2)


@pytest.mark.parametrize(
    ("dtype", "width", "group_size", "limit"),
    [
        (torch.float32, 8, 32, "fp16 or bf16"),
        (torch.bfloat16, 65536, 32, "at most 65535"),
        (torch.bfloat16, 8, 16, "multiple of 32"),
        (torch.bfloat16, 8, 64, "below K"),
    ],
)
def test_the_documented_limits_are_enforced(dtype, width, group_size, limit):
    x, scale = torch.ones(1, 64, dtype=dtype), torch.ones(64 // group_size, width, dtype=dtype)
    weight = torch.ones(64, width, dtype=torch.int8)
    with pytest.raises(RuntimeError, match=limit):
        npu_weight_quant_batchmatmul(x, weight, scale, antiquant_group_size=group_size)
