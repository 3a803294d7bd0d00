"""Each instruction set's kernels against the reference, to the last bit. `make sanitize` runs these too."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hwqat.grids.schemes import grid_of, make_scheme
from hwqat.kernels.layer_trial import LayerTrial
from hwqat.plugin import QuantizedWeight, fake_quantize_activations
from hwqat_cpu import dispatch, float_matmul, library
from hwqat_cpu.quantize import Quantizer
from shortcuts import fake_quantize_weight, quantize_on_grid

DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
HUGE = 2.0**126


def native(isa, scheme, dtype=torch.float32, width=32):
    return dispatch.all_quant_kernels(isa, scheme, width, dtype, torch.mm)


def round_trip(kernels, name, *inputs):
    return kernels.dequantize(getattr(kernels, name)(*inputs))


@st.composite
def matrices(draw, width, largest):
    values = st.one_of(
        st.just(0.0),
        st.integers(-30, 30).map(lambda n: n / 2),  # ties
        st.floats(-4, 4, width=32),
        st.floats(-largest, largest, width=32),
    )
    # hypothesis is slow to draw thousands of values, so it draws a few, which a seed scatters among others.
    drawn = torch.tensor(draw(st.lists(values, min_size=1, max_size=32)))
    chance, shape = (
        torch.Generator().manual_seed(draw(st.integers(0, 999))),
        (draw(st.integers(1, 19)), width),
    )
    scattered = drawn[torch.randint(len(drawn), shape, generator=chance)]
    others, chances = torch.rand(2, *shape, generator=chance)
    is_drawn = chances < draw(st.sampled_from([1, 0.5, 0.05]))
    return torch.where(is_drawn, scattered, 8 * others - 4).to(draw(DTYPES))


@given(
    st.data(),
    st.sampled_from(["w4a16", "w8a8"]),
    st.sampled_from([1, 3, 17, 32, 64, 300]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    DTYPES,
)
def test_weights_equal_the_reference(isa, data, name, group, scale_dtype, dtype):
    scheme = make_scheme(name, group, scale_dtype)
    weight = data.draw(
        matrices(group * data.draw(st.integers(1, 3)), 6e4 if scale_dtype == torch.float16 else HUGE)
    )
    found = round_trip(native(isa, scheme, dtype), "quantize_weight", weight)
    assert torch.equal(found, fake_quantize_weight(weight, scheme, dtype))


@given(st.data(), st.sampled_from(["w4a8", "w8a8"]), st.integers(1, 70), DTYPES)
def test_activations_equal_the_reference(isa, data, name, width, dtype):
    scheme, x = make_scheme(name), data.draw(matrices(width, HUGE))
    expected = fake_quantize_activations(x, scheme, dtype)
    assert torch.equal(round_trip(native(isa, scheme, dtype), "quantize_activations", x), expected)
    assert torch.equal(Quantizer(isa, scheme, dtype).fake_activations(x), expected)


def test_threads_share_out_a_large_matrix_without_gaps(isa, on_threads):
    scheme, x = make_scheme("w4a8"), torch.randn(301, 608, generator=torch.Generator().manual_seed(0))
    kernels = native(isa, scheme)
    weight, activations = on_threads(
        3, lambda: [round_trip(kernels, name, x) for name in ("quantize_weight", "quantize_activations")]
    )
    assert torch.equal(weight, fake_quantize_weight(x, scheme, torch.float32))
    assert torch.equal(activations, fake_quantize_activations(x, scheme, torch.float32))


@pytest.mark.parametrize("bad", [float("nan"), -float("nan"), float("inf")])
def test_a_value_that_is_not_finite_is_not_hidden(isa, bad):
    kernels, x = native(isa, make_scheme("w4a8"), torch.bfloat16), torch.ones(2, 32)
    x[0, 5] = bad
    for kernel in "quantize_weight", "quantize_activations":
        assert round_trip(kernels, kernel, x).isfinite().all(-1).tolist() == [False, True]


@given(st.data(), st.sampled_from(["w2a16", "w3a16", "w4a8", "w8a8"]), st.sampled_from([3, 32, 300]), DTYPES)
def test_weights_on_a_given_grid_equal_the_reference(isa, data, name, group, dtype):
    scheme, weight = make_scheme(name, group), data.draw(matrices(2 * group, HUGE))
    grid = torch.randn(2, len(weight), 2, generator=torch.Generator().manual_seed(0))
    found = round_trip(native(isa, scheme, dtype), "quantize_on_grid", weight, *grid)
    assert torch.equal(found, quantize_on_grid(weight, *grid, scheme).dequantize(dtype))


@pytest.mark.dot_products
@given(
    st.sampled_from(["w4a8", "w8a8", "w4a16", "w2a16", "w8a16"]),
    st.sampled_from([8, 32, 72]),
    st.tuples(st.integers(1, 50), st.integers(1, 4), st.integers(1, 30)),
    DTYPES,
)
def test_packed_layers_equal_the_reference(isa, name, group, sizes, dtype):
    scheme, (rows, groups, tokens) = make_scheme(name, group), sizes
    trial = LayerTrial(dtype, torch.device("cpu"), grid_of(scheme), rows, groups * group, tokens)
    assert trial.fault(native(isa, scheme, dtype), "packed_linear") is None


@pytest.mark.dot_products
@pytest.mark.parametrize(("name", "activations"), [("w8a8", "asymmetric"), ("w4a8", "symmetric")])
@pytest.mark.parametrize("tokens", [3, 19])
def test_packed_layers_take_either_kind_of_activations_at_either_width(isa, name, activations, tokens):
    scheme = replace(make_scheme(name, 32), activations=activations)
    trial = LayerTrial(torch.float32, torch.device("cpu"), grid_of(scheme), 20, 96, tokens)
    assert trial.fault(native(isa, scheme, torch.float32), "packed_linear") is None


@pytest.mark.dot_products
@pytest.mark.parametrize("code", [-128, 127])
def test_the_largest_integer_sums_do_not_saturate(isa, code):
    weight = QuantizedWeight(torch.full((1, 4096), code, dtype=torch.int8), torch.ones(1, 1))
    layer = native(isa, make_scheme("w8a8")).packed_linear(weight)
    assert layer(torch.full((1, 4096), -127.5)).item() == 4096 * code * -128
    assert layer(torch.full((1, 4096), float("nan"))).isnan().all()


def test_without_the_library_the_reference_runs_and_the_plan_says_so(run, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    monkeypatch.setattr(dispatch, "libraries", library.libraries.__wrapped__)
    plan = run("qat").report.plan
    assert plan.decisions["kernels"] == "reference"
    assert any("were not built" in note for note in plan.notes)


@pytest.mark.parametrize("sizes", [(0, 3, 2), (2, 0, 3), (2, 1, 1), (5, 7, 70), (53, 601, 35), (590, 9, 70)])
def test_the_float_matmul_takes_any_layout(isa, sizes, on_threads):
    (rows, depth, width), generator = sizes, torch.Generator().manual_seed(0)
    a, b = torch.randn(rows, depth, generator=generator), torch.randn(depth, width, generator=generator)

    def layouts(x):
        wide = torch.nn.functional.pad(x, (0, 1024 - x.shape[1]))[:, : x.shape[1]]
        return x, x.T.contiguous().T, wide, torch.stack([x, x], -1)[..., 0]

    expected = float_matmul.native_matmul(isa, a, b)
    torch.testing.assert_close(expected, (a.double() @ b.double()).float(), rtol=1e-5, atol=1e-4)
    for left, right in zip(layouts(a), layouts(b)[::-1], strict=True):
        assert torch.equal(
            on_threads(3, lambda x=left, y=right: float_matmul.native_matmul(isa, x, y)), expected
        )


@pytest.mark.dot_products
@pytest.mark.parametrize("name", ["q4_0", "q8_0", "q6_k", "iq4_nl"])
@pytest.mark.parametrize("tokens", [2, 9])
def test_packed_layers_read_fp16_scales_over_several_passes(isa, name, tokens):
    grid = grid_of(make_scheme(name))
    trial = LayerTrial(torch.float32, torch.device("cpu"), grid, 21, 768, tokens)
    assert trial.fault(native(isa, grid.scheme, width=768), "packed_linear") is None


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@given(st.integers(0, 9), st.integers(1, 9), st.integers(1, 9), st.booleans(), st.booleans())
def test_onednn_multiplies_any_layout(m, k, n, flip_a, flip_b):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(m, k, generator=generator), torch.randn(k, n, generator=generator)
    a, b = (x.T.contiguous().T if flip else x for x, flip in ((a, flip_a), (b, flip_b)))
    torch.testing.assert_close(float_matmul.onednn_matmul(a, b), a @ b)
