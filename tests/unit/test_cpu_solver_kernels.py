"""Calibration's kernels and the rounded products, in each instruction set. `make sanitize` runs these too."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hwqat.grids.tensors import QuantizedActivations
from hwqat.kernels.checked_backend import Offer, OfferTrial
from hwqat.kernels.solver import SOLVER_KERNELS
from hwqat.kernels.solver_trial import SolverTrial
from hwqat_cpu import dispatch
from hwqat_cpu.rounded_product import Int8Linear, int8_matmul, int16_matmul, rounded_gradient

HOST = torch.device("cpu")
SIDES, DEPTHS = st.integers(1, 70), st.sampled_from([1, 15, 64, 65, 300, 576, 2049, 4200])


def products(isa):
    """Each with its bound on the error, as a share of the product's length."""
    return (
        (partial(int16_matmul, isa), 5e-4),
        (partial(int8_matmul, isa), 0.03),
        (lambda a, b: Int8Linear(isa, b.T)(a), 0.03),
    )


@settings(max_examples=8)
@given(st.integers(1, 3), SIDES, st.integers(1, 5), st.sampled_from([1, 16, 20]), st.integers(1, 40), SIDES)
def test_every_solver_kernel_equals_the_reference_at_any_size(
    isa, matrices, outputs, groups, size, columns, tokens
):
    trial = SolverTrial(torch.bfloat16, HOST, matrices, outputs, groups, size, columns, tokens)
    kernels = dispatch.all_solver_kernels(isa)
    assert not {name: fault for name in SOLVER_KERNELS if (fault := trial.fault(kernels, name))}


@pytest.mark.dot_products
def test_threads_share_out_the_work(isa, on_threads):
    trial, kernels = (
        SolverTrial(torch.float32, HOST, 2, 150, 7, 16, 40, 200),
        dispatch.all_solver_kernels(isa),
    )
    assert not on_threads(
        3, lambda: [fault for name in SOLVER_KERNELS if (fault := trial.fault(kernels, name))]
    )
    offer = Offer("cpu", int16_matmul=partial(int16_matmul, isa))
    assert on_threads(3, lambda: OfferTrial(torch.float32, HOST).fault(offer, "int16_matmul")) is None


@pytest.mark.dot_products
@settings(max_examples=12)
@given(st.integers(8, 70), DEPTHS, st.integers(8, 70), st.booleans(), st.booleans())
def test_a_rounded_product_is_close_at_any_size_and_in_any_layout(isa, rows, depth, columns, turn_a, turn_b):
    a, b = torch.randn(rows + columns, depth, generator=torch.Generator().manual_seed(0)).split(
        [rows, columns]
    )
    a, b = (x.T.contiguous().T if turn else x for x, turn in ((a, turn_a), (b.T, turn_b)))
    for product, bound in products(isa):
        assert (product(a, b) - a @ b).norm() < bound * (a @ b).norm()


@pytest.mark.dot_products
@settings(max_examples=12)
@given(SIDES, DEPTHS, st.sampled_from([(1, 37), (3, 16), (5, 48)]), st.booleans())
def test_a_product_with_codes_equals_that_with_their_values(isa, rows, depth, groups, has_zeros):
    random, (count, size) = torch.Generator().manual_seed(0), groups
    grad, scales = torch.randn(depth, rows + count, generator=random).split([rows, count], 1)
    codes = torch.randint(-128, 128, (depth, count * size), generator=random, dtype=torch.int8)
    zeros = codes[:, :count].float() * has_zeros
    values = ((codes.view(depth, count, size) - zeros[..., None]) * scales[..., None]).flatten(1)
    coded = QuantizedActivations(codes, scales.contiguous(), zeros if has_zeros else None)
    assert rounded_gradient(isa, grad.T, coded).equal(int8_matmul(isa, grad.T, values))


@pytest.mark.dot_products
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_no_sum_overflows_on_the_lines_with_the_largest_products(isa, size):
    counts = torch.tensor([1, 2, 3, 4, 8, 16, 64, 256]).unsqueeze(1)
    lines = size * (torch.arange(256) < counts)
    lines = torch.cat([lines, -lines])
    for product, bound in products(isa):
        torch.testing.assert_close(product(lines, lines.T), lines @ lines.T, rtol=1.4 * bound, atol=0)


@pytest.mark.dot_products
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_shows_in_its_own_row_alone(isa, value):
    a, b = torch.ones(3, 100), torch.ones(100, 5)
    a[1, 70], a[2] = value, 0
    for product, _ in products(isa):
        found = product(a, b)
        assert found.isfinite().all(1).tolist() == [True, False, True]
        assert not found[2].any()
