import pytest
import torch

triton = pytest.importorskip("triton")


@pytest.fixture(params=[80, 90])
def ptx(request, tmp_path, monkeypatch):
    """Compile a kernel for an architecture."""
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def ptx(kernel, types, fixed, options):
        signature = dict(zip(kernel.arg_names, types.split(), strict=False)) | dict.fromkeys(
            fixed, "constexpr"
        )
        program = triton.compiler.ASTSource(kernel, signature, fixed)
        compiled = triton.compile(program, GPUTarget("cuda", request.param, 32), options)
        assert compiled.asm["cubin"]
        assert f".target sm_{request.param}" in compiled.asm["ptx"]
        return compiled.asm["ptx"]

    return ptx


def inexact(ptx):
    """The interpreter cannot show these: each would round otherwise than the reference."""
    return [word for word in ("fma.", "div.full", ".approx") if word in ptx]


@pytest.mark.parametrize(
    ("types", "arguments"),
    [
        ("*fp32 *bf16", (32, 4, False, torch.bfloat16)),
        ("*bf16 *i8", (576, 8, True, torch.float32)),
        ("*fp32 *fp32", (4096, 8, False, torch.float16)),
    ],
    ids=["weights", "activations", "channels"],
)
def test_rounding_compiles_to_exact_arithmetic(ptx, types, arguments):
    from hwqat_gpu.triton_kernel import constants, options, quantize_groups

    code = ptx(quantize_groups, f"{types} *fp32 *fp32 i32", constants(*arguments), options(arguments[0]))
    assert "div.rn" in code
    assert not inexact(code)


@pytest.mark.parametrize("layer", [(32, 18, True), (576, 1, False)], ids=["w4a8", "w8a8"])
def test_the_product_compiles_to_integer_tensor_cores(ptx, layer):
    from hwqat_gpu.triton_codes import multiply_codes, product_constants

    types = "*i8 *fp32 *fp32 *i8 *fp32 *bf16 i32 i32"
    assert ".s32.s8.s8" in ptx(
        multiply_codes, types, product_constants(*layer), {"num_warps": 8, "enable_fp_fusion": True}
    )
