"""Error-compensated rounding, against the textbook algorithm and against plain rounding."""

import pytest
import torch

from hwqat.calibration import gptq
from hwqat.calibration.damping import STRENGTH, damping
from hwqat.calibration.embeddings import embedding_factor
from hwqat.calibration.error_weights import ErrorWeights
from hwqat.calibration.sensitivity import Sensitivity
from hwqat.calibration.statistics import LayerStatistics
from hwqat.grids.residuals import nearest_level
from hwqat.grids.schemes import GRIDS, grid_of, make_scheme
from hwqat.kernels import solver
from shortcuts import fake_quantize_weight, on_cpu

pytestmark = pytest.mark.arithmetic

SCALAR_GRIDS = [name for name, grid in GRIDS.items() if not grid.has_vectors]
GENERATOR = torch.Generator().manual_seed(0)
WEIGHT = torch.randn(32, 96, generator=GENERATOR) * 0.1
X = (
    torch.randn(2000, 96, generator=GENERATOR)
    @ torch.randn(96, 96, generator=GENERATOR)
    * torch.linspace(0.2, 2, 96)
)


def rounded(weight, x, f, name, transposed=False, weights=None, native=True):
    """The weight's values on the grid, and its fit."""
    grid, context = grid_of(make_scheme(name, scale_dtype=torch.bfloat16)), on_cpu("fp32", native=native)
    (sums := LayerStatistics(weight[None], context)).add(x, f, weights)
    target, factor = sums.solve()
    if transposed:
        moved, params = gptq.round_transposed(
            target[0], factor, grid, True, context.solver, torch.ones(len(weight))
        )
    else:
        moved, params = gptq.round_rows(target, factor, grid, True, context.solver)
    return grid.encode(moved, params).dequantize(torch.float32), params


@pytest.mark.parametrize("at_once", [5, 40, 128])
def test_the_codes_are_those_of_the_textbook_algorithm(monkeypatch, at_once):
    monkeypatch.setattr(gptq, "MOST_COLUMNS", at_once)
    values, params = rounded(WEIGHT, X, X, "w4a16", native=False)
    gram = X.T @ X
    hessian = gram.double() + damping(gram.tril()[None], torch.tensor([[2000.0]]), STRENGTH)[0].diag()
    inverse, weight, expected = hessian.inverse(), WEIGHT.double(), torch.empty(32, 96)
    for j in hessian.diagonal().argsort(descending=True):
        scale = params.scales[:, j // 32]
        expected[:, j] = (weight[:, j] / scale).round().clamp(-8, 7) * scale
        weight = weight - torch.outer((weight[:, j] - expected[:, j]) / inverse[j, j], inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    assert torch.equal(values, expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", [*SCALAR_GRIDS, "w3a16-asym"])
def test_the_output_is_closer_than_with_plain_rounding(name, transposed):
    scheme = make_scheme(name, scale_dtype=torch.bfloat16)
    if transposed and grid_of(scheme).rows_together > 1:
        pytest.skip("no format holds a transposed layer in blocks")
    generator = torch.Generator().manual_seed(0)
    weight, mixing = 0.1 * torch.randn(2, 256, 256, generator=generator)
    x = torch.randn(2000, 256, generator=generator) @ mixing * torch.linspace(0.2, 2, 256)
    values, params = rounded(weight, x, x, name, transposed)
    assert torch.equal(params.scales, grid_of(scheme).storable(params.scales))
    plain = fake_quantize_weight(weight.T if transposed else weight, scheme, torch.float32)
    ours, theirs = ((x @ ((q.T if transposed else q) - weight).T).norm() for q in (values, plain))
    assert ours < 0.8 * theirs


def test_the_error_moves_away_from_the_tokens_that_count():
    def error(guide):
        (weights,) = guide.token_weights([len(X)])
        return (X[:20] @ (rounded(WEIGHT, X, None, "w4a16", weights=weights)[0] - WEIGHT).T).norm()

    weights = torch.where(torch.arange(2000) < 20, 1e6, 1.0)
    assert error(ErrorWeights(weights, torch.ones(32))) < 0.6 * error(ErrorWeights.even(32))
    assert error(ErrorWeights(weights[:50], torch.ones(32))) == error(
        ErrorWeights.even(32)
    )  # those were other tokens


def test_a_transposed_weights_scales_are_searched_after_it_has_moved(monkeypatch):
    def error():
        return (X @ (rounded(WEIGHT, X, X, "w4a16", True)[0] - WEIGHT.T)).norm()

    late = error()
    monkeypatch.setattr(gptq, "SEARCHED_AT_ONCE", 96)
    assert late < error()


@pytest.mark.parametrize("weight", [WEIGHT, WEIGHT.repeat(2, 1)], ids=["wide", "not wide"])
def test_an_error_in_the_inputs_is_partly_undone(weight):
    drifted = 0.9 * X
    values = rounded(weight, drifted, X, "w8a16")[0]
    assert (drifted @ values.T - X @ weight.T).norm() < 0.6 * ((drifted - X) @ weight.T).norm()


@pytest.mark.parametrize(("follows", "least", "most"), [(True, 0.75, 1), (False, 0, 0.02)])
def test_wanted_outputs_are_fitted_only_as_far_as_they_follow_from_the_inputs(follows, least, most):
    random = torch.Generator().manual_seed(0)
    x, change = torch.randn(8000, 96, generator=random), torch.randn(32, 96, generator=random)
    more = x @ change.T if follows else (x @ change.T)[torch.randperm(8000, generator=random)]
    sums = LayerStatistics(WEIGHT[None], on_cpu("fp32"))
    f = x + x.roll(1, 1)
    sums.add_with_gaps(x, f, more - (f - x) @ WEIGHT.T, torch.ones(8000))
    assert least <= (sums.solve()[0][0] - WEIGHT).norm() / change.norm() <= most


def test_scales_are_negative_only_where_that_is_allowed():
    for signed in True, False:
        assert (GRIDS["w4a8"].search(WEIGHT, torch.ones(96), signed).scales < 0).any() == signed


def test_dead_inputs_and_zero_weights_stay_finite():
    x = X * (torch.arange(96) % 2)
    values = rounded(WEIGHT * (torch.arange(96) >= 32), x, x, "q4_0")[0]
    assert values.isfinite().all()
    assert values[:, :32].abs().max() < 1e-5


@pytest.mark.parametrize("width", [5, 24, 67])
def test_sums_that_are_taken_in_bands_are_the_whole_products(monkeypatch, width):
    monkeypatch.setattr(solver, "LEAST_BAND", 7)
    x, weights, gram = X[:30, :width], torch.linspace(0.5, 2, 30), torch.zeros(width, width)
    for part in zip(x.split(10), weights.split(10), strict=True):
        solver.add_products(gram, None, *part)
    torch.testing.assert_close(gram.tril(), (x.T * weights @ x).tril(), rtol=1e-4, atol=0.01)


@pytest.mark.parametrize("name", ["w4a16", "mlx3", "iq4_nl"])
def test_matrices_that_are_solved_together_get_what_each_gets_alone(name):
    weights = torch.randn(3, 8, 192, generator=torch.Generator().manual_seed(0))
    inputs, context = [X[:900].repeat(1, 2), X[:0], X[900:950].repeat(1, 2).flip(1)], on_cpu("fp32")

    def solved(numbers):
        sums = LayerStatistics(weights[numbers], context, prior_tokens=16)
        for place, x in enumerate(inputs[number] for number in numbers):
            if len(x):
                sums.add(x, 1.01 * x, matrix=place)
        return GRIDS[name].encode(*gptq.round_rows(*sums.solve(), GRIDS[name], True, context.solver)).codes

    together, alone = solved([0, 1, 2]), torch.cat([solved([number]) for number in range(3)])
    assert (together == alone).float().mean() > 0.99
    unreached = GRIDS[name].encode(weights[1], GRIDS[name].search(weights[1], torch.ones(192), True))
    assert torch.equal(together[8:16], unreached.codes)


def test_a_gram_matrix_in_int8_can_be_factorized_though_one_token_outweighs_all():
    x = X.repeat(1, 8)[:1000] * torch.linspace(1, 3, 768)
    x[0] *= 1000
    (sums := LayerStatistics(torch.zeros(1, 1, 768), on_cpu("int16"))).add(x)
    assert (sums.solve()[1].importance > 0).all()


@pytest.mark.parametrize("name", SCALAR_GRIDS)
def test_a_grids_levels_are_the_codes_that_it_rounds_to(name):
    grid = GRIDS[name]
    x = torch.linspace(1.1 * grid.limits[0] - 1, 1.1 * grid.limits[1], 4001) + 0.000123
    assert torch.equal(nearest_level(x, grid.levels), grid.nearest(x))


def test_a_few_huge_channels_leave_an_embeddings_other_errors_compensated():
    def error(x):
        context, grid = on_cpu(), GRIDS["w4a16"]
        factor = embedding_factor("head", 96, Sensitivity(len(x), grams={"head": x.T @ x}), context)
        rounded = grid.encode(*gptq.round_rows(WEIGHT[None], factor, grid, True, context.solver))
        return (alike[:, 1:] @ (rounded.dequantize(torch.float32) - WEIGHT)[:, 1:].T).norm()

    alike = X[:, :8] @ torch.randn(8, 96, generator=torch.Generator().manual_seed(1))
    huge = 100 * alike.std() * torch.randn(len(X), 1, generator=torch.Generator().manual_seed(2))
    assert error(torch.cat([huge, alike[:, 1:]], 1)) < 1.5 * error(alike)
