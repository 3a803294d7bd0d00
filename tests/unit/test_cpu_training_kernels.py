"""The kernels that train from codes, in each instruction set. `make sanitize` runs these too."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hwqat.grids.schemes import grid_of, make_scheme
from hwqat.kernels.layer_trial import LAYER_KERNELS, LayerTrial
from hwqat.plugin import (
    QuantizedActivations,
    QuantizedWeight,
    int8_input_gradient,
    int8_weight_gradient,
    quantize_activations,
)
from hwqat_cpu import dispatch
from shortcuts import quantize_weight

DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
W4A8, W8A8 = make_scheme("w4a8"), make_scheme("w8a8")


def native(isa, scheme, dtype=torch.float32, width=32):
    return dispatch.all_quant_kernels(isa, scheme, width, dtype, torch.mm)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def faults(trial, kernels):
    offered = (name for name in LAYER_KERNELS if getattr(kernels, name))
    return {name: fault for name in offered if (fault := trial.fault(kernels, name))}


def noise(count):
    return torch.rand(count, generator=torch.Generator().manual_seed(1))


@pytest.mark.dot_products
@given(
    st.sampled_from(["w4a8", "w8a8"]),
    st.sampled_from([3, 8, 32, 72]),
    st.tuples(st.integers(1, 70), st.integers(1, 4), st.integers(1, 30)),
    DTYPES,
)
def test_every_kernel_equals_the_reference_at_any_size(isa, name, group, sizes, dtype):
    scheme, (rows, groups, tokens) = make_scheme(name, group, dtype), sizes
    kernels = native(isa, scheme, dtype, groups * group)
    trial = LayerTrial(dtype, torch.device("cpu"), grid_of(scheme), rows, groups * group, tokens)
    assert not faults(trial, kernels)


@given(
    st.sampled_from(["iq4_nl", "iq4_xs", "q4_1", "q2_k", "q5_k", "q6_k", "mlx3", "mlx8"]),
    st.tuples(st.integers(1, 3), st.integers(1, 30)),
    DTYPES,
)
def test_the_kernels_for_tables_and_offsets_equal_the_reference_at_any_size(isa, name, sizes, dtype):
    grid, (blocks, rows) = grid_of(make_scheme(name, None, dtype)), sizes
    kernels = native(isa, grid.scheme, dtype, blocks * grid.block_size)
    assert kernels.quantize_on_grid or kernels.quantize_with_offsets
    trial = LayerTrial(dtype, torch.device("cpu"), grid, 5, blocks * grid.block_size, rows)
    assert not faults(trial, kernels)


@pytest.mark.dot_products
@pytest.mark.parametrize("tokens", [1, 600])
@pytest.mark.parametrize("scheme", [W4A8, W8A8], ids=str)
def test_training_and_the_packed_layer_give_the_same_bits(isa, scheme, tokens):
    kernels, x = native(isa, scheme), random(tokens, 96)
    weight = kernels.quantize_weight(random(50, 96, seed=1))
    trained = kernels.integer_product(kernels.quantize_activations(x), weight)
    assert torch.equal(trained, kernels.packed_linear(weight)(x))


@pytest.mark.dot_products
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 4088), (4, 4096), (8, 32768)])
@pytest.mark.parametrize("sign", [-1, 1])
def test_the_largest_sums_are_exact(isa, bits, group, sign):
    code = -(2 ** (bits - 1)) if sign < 0 else 2 ** (bits - 1) - 1
    weight = QuantizedWeight(torch.full((1, group), code, dtype=torch.int8), torch.ones(1, 1))
    codes = torch.tensor([[127], [-128]], dtype=torch.int8).repeat(1, group)
    x = QuantizedActivations(codes, torch.ones(2, 1), torch.tensor([[-128.0], [127.0]]))
    found = native(isa, make_scheme(f"w{bits}a8", group), width=group).integer_product(x, weight)
    assert found.flatten().tolist() == [255 * code * group, -255 * code * group]


@pytest.mark.dot_products
@pytest.mark.parametrize("group", [8, 32, 256])
def test_whole_bytes_never_saturate(isa, group):
    """Pairs of codes on either side of the sum of 128, past which AVX2's 16 bits would not hold products."""
    generator = torch.Generator().manual_seed(0)
    edges = torch.tensor([-128, -127, -65, -64, -1, 0, 1, 64, 65, 127], dtype=torch.int8)
    codes = edges[torch.randint(len(edges), (45, 256), generator=generator)]
    codes[:20] *= torch.rand(20, 256, generator=generator) < 0.2  # so that some lines need no care
    weight = edges[[0, -1]][torch.randint(2, (37, 256), generator=generator)]
    zeros = torch.randint(-128, 128, (45, 1), generator=generator)
    found = native(isa, make_scheme("w8a8", group), width=256).integer_product(
        QuantizedActivations(codes, torch.ones(45, 1), zeros.float()),
        QuantizedWeight(weight, torch.ones(37, 256 // group)),
    )
    assert torch.equal(found.long(), (codes - zeros) @ weight.long().T)


@pytest.mark.dot_products
def test_gradients_sum_more_terms_than_32_bits_hold(isa):
    count, kernels = 140_001, native(isa, W8A8)
    codes = torch.full((count, 8), 127, dtype=torch.int8)
    x = QuantizedActivations(codes, torch.ones(count, 1), torch.full((count, 1), -128.0))
    found = kernels.int8_weight_gradient(torch.ones(count, 1), x, noise(count + 1))
    torch.testing.assert_close(found, torch.full((1, 8), 255.0 * count), rtol=1e-4, atol=0)
    weight = QuantizedWeight(codes, torch.ones(count, 1))
    found = kernels.int8_input_gradient(torch.ones(1, count), weight, noise(2 * count + 9))
    torch.testing.assert_close(found, torch.full((1, 8), 127.0 * count), rtol=1e-2, atol=0)


@pytest.mark.dot_products
def test_threads_share_out_large_matrices_and_change_no_bit(isa, on_threads):
    kernels, grad = native(isa, W4A8), random(601, 203, seed=2)
    x, weight = (
        quantize_activations(random(601, 96), W4A8),
        quantize_weight(random(203, 96), W4A8),
    )
    for_x, for_weight = noise(601 + 2 * 203 + 96), noise(601 + 203)

    def products():
        gradients = (
            kernels.int8_input_gradient(grad, weight, for_x),
            kernels.int8_weight_gradient(grad, x, for_weight),
        )
        exact = kernels.input_gradient(grad, weight), kernels.weight_gradient(grad, x)
        return kernels.integer_product(x, weight), *gradients, *exact, kernels.dequantize(x)

    alone, values = on_threads(1, products), x.dequantize(torch.float32)
    torch.testing.assert_close(on_threads(3, products), alone, rtol=0, atol=0)
    expected = int8_input_gradient(grad, weight, for_x, W4A8), int8_weight_gradient(grad, x, for_weight)
    matrix = weight.dequantize(torch.float32)
    floats = values @ matrix.T, *expected, grad @ matrix, grad.T @ values, values
    torch.testing.assert_close(alone, floats, rtol=1e-4, atol=1e-4)


@pytest.mark.dot_products
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_reaches_the_result(isa, bad):
    kernels, sound, spoilt = native(isa, W4A8), random(2, 32), random(2, 32)
    spoilt[0, 1] = bad
    weight, x = kernels.quantize_weight(random(32, 32)), kernels.quantize_activations(sound)

    def finite(y):
        return y.isfinite().all(1).tolist()

    assert finite(kernels.integer_product(kernels.quantize_activations(spoilt), weight)) == [False, True]
    assert finite(kernels.int8_input_gradient(spoilt, weight, noise(98))) == [False, True]
    assert finite(kernels.int8_weight_gradient(spoilt, x, noise(34)))[:3] == [True, False, True]


def test_operands_that_do_not_fit_are_refused_before_the_c_reads_them(isa):
    kernels = native(isa, W4A8)
    weight, x = kernels.quantize_weight(random(8, 32)), kernels.quantize_activations(random(2, 64))
    for call in (
        lambda: kernels.integer_product(x, weight),
        lambda: kernels.int8_input_gradient(random(2, 8), weight, noise(3)),
        lambda: kernels.int8_weight_gradient(random(3, 8), x, noise(11)),
        lambda: kernels.scale_gradient(random(2, 32), weight),
        lambda: kernels.quantize_weight(torch.empty(8, 32, device="meta")),
    ):
        with pytest.raises(ValueError, match="expected"):
            call()
