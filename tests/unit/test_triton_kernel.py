import pytest
import torch

triton = pytest.importorskip("triton")


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("source", "target", "arguments"),
    [
        ("fp32", "bf16", (32, 4, False, torch.bfloat16)),
        ("bf16", "bf16", (576, 8, True, torch.float32)),
        ("fp32", "fp32", (4096, 8, False, torch.float16)),
    ],
    ids=["weights", "activations", "channels"],
)
def test_the_kernel_compiles_to_exact_arithmetic(
    architecture, source, target, arguments, tmp_path, monkeypatch
):
    from triton.backends.compiler import GPUTarget

    from hwqat_gpu.triton_kernel import constants, fake_quantize_groups, options

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    fixed = constants(*arguments)
    signature = {"source": f"*{source}", "target": f"*{target}", "groups": "i32"}
    program = triton.compiler.ASTSource(
        fake_quantize_groups, signature | dict.fromkeys(fixed, "constexpr"), fixed
    )
    compiled = triton.compile(program, GPUTarget("cuda", architecture, 32), options(fixed["SIZE"]))
    ptx = compiled.asm["ptx"]
    assert compiled.asm["cubin"]
    assert f".target sm_{architecture}" in ptx
    # The interpreter cannot show these: each would round otherwise than the reference.
    assert "div.rn" in ptx
    assert not [word for word in ("fma.", "div.full", ".approx") if word in ptx]
