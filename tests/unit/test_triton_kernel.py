"""What the launchers ask of a GPU at a large model's sizes, compiled for it without one."""

from functools import partial

import pytest
import torch

from hwqat.grids.schemes import GRIDS, make_scheme
from hwqat.plugin import QuantizedWeight, quantize_activations
from hwqat_gpu.dispatch import offer

triton = pytest.importorskip("triton")

SHARED_MEMORY = 99 * 1024  # the least that a card from sm_80 on gives one program
INEXACT = "fma.", "div.full", ".approx"  # each would round otherwise than the reference


@pytest.fixture(params=[80, 90])
def ptx(request, tmp_path, monkeypatch):
    """Call a launcher, and return the code of its one kernel, specialized as a launch would have it."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, create_function_from_signature

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    target, found = GPUTarget("cuda", request.param, 32), []
    backend = triton.compiler.make_backend(target)

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        assert all(count < 2**16 for count in grid[1:])
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *form = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
        found.append(triton.compile(triton.compiler.ASTSource(kernel, *form), target, vars(options)))

    def ptx(launcher, *args):
        launcher(*args)
        (compiled,) = found
        found.clear()
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY
        assert f".target sm_{request.param}" in compiled.asm["ptx"]
        return compiled.asm["ptx"]

    monkeypatch.setattr(JITFunction, "run", compile_only)
    return ptx


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def is_exact(code):
    return "div.rn" in code and not any(word in code for word in INEXACT)


@pytest.mark.parametrize("a", [None, blank(2048, 4096)], ids=["gram", "cross"])
def test_products_are_added_on_bf16_tensor_cores(ptx, a):
    from hwqat_gpu.triton_solver import add_products

    b = blank(2048, 14336, dtype=torch.bfloat16 if a is None else torch.float32)
    assert ".f32.bf16.bf16" in ptx(
        add_products, blank(14336 if a is None else 4096, 14336), a, b, blank(2048)
    )


@pytest.mark.parametrize(("name", "size", "fit"), [("q2_k", 16, True), ("fp8", 14336, False)])
def test_the_scale_search_compiles_to_exact_arithmetic(ptx, name, size, fit):
    from hwqat_gpu.triton_solver import residual_sums

    shape, grid = (4096, 14336 // size), GRIDS[name]
    scales = blank(17, *shape)
    given = blank(*shape, size), blank(1, shape[1], size), scales, None if grid.scheme.symmetric else scales
    assert is_exact(ptx(residual_sums, *given, grid.levels, fit))


@pytest.mark.parametrize(("name", "matrices", "inputs"), [("q4_k", 128, 128), ("iq4_nl", 1, 1)])
def test_the_column_loop_compiles_to_exact_arithmetic(ptx, name, matrices, inputs):
    from hwqat_gpu.triton_solver import round_columns

    x, grid = blank(matrices, inputs, 4096), GRIDS[name]
    given = x, x, blank(matrices, inputs, inputs), x, None if grid.scheme.symmetric else x
    assert is_exact(ptx(round_columns, *given, grid.levels))


@pytest.mark.parametrize(("name", "has_feed"), [("iq3_xxs", True), ("iq1_m", False)])
def test_the_search_of_a_codebook_compiles(ptx, name, has_feed):
    from hwqat_gpu.triton_vectors import round_vectors

    size, (codebook,) = GRIDS[name].scheme.group_size, GRIDS[name].codebooks
    feed = blank(128, size, size) if has_feed else None
    assert "st.global" in ptx(round_vectors, blank(128, size, 6 * 4096), blank(128, size), feed, codebook)


def layer(name, dtype=torch.bfloat16, width=14336):
    """Return a scheme's kernels, and a quantized weight."""
    scheme = make_scheme(name, scale_dtype=dtype)
    scales = blank(4096, width // (scheme.group_size or width), dtype=scheme.scale_dtype)
    codes, offsets = blank(4096, width, dtype=GRIDS[name].code_dtype), None if scheme.symmetric else scales
    return offer(scheme, width, dtype, None, has_bf16=True, has_int8=True), QuantizedWeight(
        codes, scales, offsets=offsets
    )


@pytest.mark.parametrize("name", ["w4a8", "iq4_nl", "q4_k"])
def test_taking_and_expanding_codes_compile_to_exact_arithmetic(ptx, name):
    kernels, weight = layer(name)
    kernel, steps = kernels.quantize_on_grid or kernels.quantize_with_offsets, weight.scales.float()
    assert is_exact(ptx(kernel, weight.codes.float(), steps, steps))
    assert "fma." not in ptx(kernels.dequantize, weight)


def test_rounding_inputs_compiles_to_exact_arithmetic(ptx):
    kernels, _ = layer("q4_k")
    assert is_exact(ptx(kernels.fake_quantize_blocks, blank(2048, 4096, dtype=torch.bfloat16), 256))
    (kernels, _), x = layer("w4a8", width=576), blank(9, 576, dtype=torch.bfloat16)
    assert is_exact(ptx(kernels.quantize_activations, x))
    assert "fma." not in ptx(kernels.dequantize, quantize_activations(x, make_scheme("w4a8")))


@pytest.mark.parametrize(
    ("size", "scale_dtype", "dtype"),
    [(32, torch.bfloat16, torch.bfloat16), (4096, torch.float16, torch.float32)],
)
def test_rounding_by_range_compiles_to_exact_arithmetic(ptx, size, scale_dtype, dtype):
    from hwqat_gpu.triton_kernel import fake_quantize

    rounded = partial(fake_quantize, dtype=dtype, bits=4, group_size=size, scale_dtype=scale_dtype)
    assert is_exact(ptx(rounded, blank(4096, 4096)))


@pytest.mark.parametrize(("name", "dtype"), [("w4a8", torch.float32), ("w8a8", torch.bfloat16)])
def test_the_product_compiles_to_integer_tensor_cores(ptx, name, dtype):
    (kernels, weight), x = layer(name, dtype, 576), quantize_activations(blank(99, 576), make_scheme(name))
    assert ".s32.s8.s8" in ptx(kernels.integer_product, x, weight)


@pytest.mark.parametrize("name", ["mlx4", "w8a8"])
def test_the_gradient_of_scales_compiles_to_one_pass_that_stores_only_sums(ptx, name):
    kernels, weight = layer(name, width=576)
    code = ptx(kernels.scale_gradient, weight.codes.bfloat16(), weight)
    assert code.count("st.global") < code.count("ld.global")


@pytest.mark.parametrize(
    ("name", "tokens", "dtype"),
    [
        ("q5_k", 1, torch.bfloat16),
        ("iq4_xs", 2048, torch.bfloat16),
        ("w8a16", 7, torch.bfloat16),
        ("mlx3", 2048, torch.float32),
        ("q6_k", 1, torch.float32),
    ],
)
def test_packed_weights_are_multiplied_on_tensor_cores_unless_that_would_round_fp32(ptx, name, tokens, dtype):
    kernels, weight = layer(name, dtype)
    code = ptx(kernels.packed_linear(weight), blank(tokens, 14336, dtype=dtype))
    assert (".f32.bf16.bf16" in code, "tf32" in code) == (dtype == torch.bfloat16, False)


@pytest.mark.parametrize("name", ["q6_k", "q4_k"])
def test_two_levels_of_scales_compile_to_exact_arithmetic(ptx, name):
    kernels, weight = layer(name)
    assert is_exact(ptx(kernels.storable_scales, weight.scales))
    assert weight.offsets is None or is_exact(ptx(kernels.storable_offsets, weight.scales, weight.offsets))


@pytest.mark.parametrize("name", ["nvfp4-w4a4", "fp8-block"])
def test_small_floats_compile_to_exact_arithmetic(ptx, name):
    (kernels, weight), x = layer(name, width=1024), blank(9, 1024, dtype=torch.bfloat16)
    assert is_exact(ptx(kernels.fake_quantize_groups, x, blank(1)))
    assert is_exact(ptx(kernels.quantize_on_grid, weight.codes, *[weight.scales.float()] * 2))
