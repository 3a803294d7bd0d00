"""Error-compensated rounding, against the textbook algorithm and against plain rounding."""

import pytest
import torch

from hwqat.calibration import gptq
from hwqat.calibration.error_weights import ErrorWeights
from hwqat.grids.schemes import GRIDS, grid_of, make_scheme
from shortcuts import fake_quantize_weight, on_cpu

pytestmark = pytest.mark.arithmetic

GENERATOR = torch.Generator().manual_seed(0)
WEIGHT = torch.randn(32, 96, generator=GENERATOR) * 0.1
X = (
    torch.randn(2000, 96, generator=GENERATOR)
    @ torch.randn(96, 96, generator=GENERATOR)
    * torch.linspace(0.2, 2, 96)
)


def statistics(x, f):
    sums = gptq.InputStatistics(x.shape[1], on_cpu("fp32"))
    sums.add(x, f)
    return sums


def rounded(weight, sums, name, transposed=False):
    """The weight's values on the grid, and its fit."""
    grid = grid_of(make_scheme(name, scale_dtype=torch.bfloat16))
    moved, params = gptq.round_layer(weight, sums, grid, True, transposed)
    return grid.encode(moved, params).dequantize(torch.float32), params


def test_the_codes_are_those_of_the_textbook_algorithm():
    sums = statistics(X, X)
    values, params = rounded(WEIGHT, sums, "w4a16")
    energy = sums.gram.diagonal()
    damping = gptq.DAMPING * energy.mean() + gptq.SHRINKAGE * (96 / 2000) ** 0.5 * energy
    hessian = sums.gram.double() + damping.diag()
    inverse, weight, expected = hessian.inverse(), WEIGHT.double(), torch.empty(32, 96)
    for j in hessian.diagonal().argsort(descending=True):
        scale = params.scales[:, j // 32]
        expected[:, j] = (weight[:, j] / scale).round().clamp(-8, 7) * scale
        weight = weight - torch.outer((weight[:, j] - expected[:, j]) / inverse[j, j], inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    assert torch.equal(values, expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", [*GRIDS, "w3a16-asym"])
def test_the_output_is_closer_than_with_plain_rounding(name, transposed):
    scheme = make_scheme(name, scale_dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    weight, mixing = 0.1 * torch.randn(2, 256, 256, generator=generator)
    x = torch.randn(2000, 256, generator=generator) @ mixing * torch.linspace(0.2, 2, 256)
    values, params = rounded(weight, statistics(x, x), name, transposed)
    assert torch.equal(params.scales, grid_of(scheme).storable(params.scales))
    plain = fake_quantize_weight(weight.T if transposed else weight, scheme, torch.float32)
    ours, theirs = ((x @ ((q.T if transposed else q) - weight).T).norm() for q in (values, plain))
    assert ours < 0.8 * theirs


def test_the_error_moves_away_from_the_tokens_that_count():
    def error(guide):
        sums = gptq.InputStatistics.of([X], guide.token_weights([len(X)]), on_cpu("fp32"))
        return (X[:20] @ (rounded(WEIGHT, sums, "w4a16")[0] - WEIGHT).T).norm()

    weights = torch.where(torch.arange(2000) < 20, 1000.0, 1.0)
    assert error(ErrorWeights(weights, torch.ones(32))) < 0.6 * error(ErrorWeights.even(32))
    assert error(ErrorWeights(weights[:50], torch.ones(32))) == error(
        ErrorWeights.even(32)
    )  # those were other tokens


def test_a_transposed_weights_scales_are_searched_after_it_has_moved(monkeypatch):
    def error():
        return (X @ (rounded(WEIGHT, statistics(X, X), "w4a16", True)[0] - WEIGHT.T)).norm()

    late = error()
    monkeypatch.setattr(gptq, "SEARCHED_AT_ONCE", 96)
    assert late < error()


def test_an_error_in_the_inputs_is_partly_undone():
    drifted = 0.9 * X
    values = rounded(WEIGHT, statistics(drifted, X), "w8a16")[0]
    assert (drifted @ values.T - X @ WEIGHT.T).norm() < 0.6 * ((drifted - X) @ WEIGHT.T).norm()


def test_scales_are_negative_only_where_that_is_allowed():
    for signed in True, False:
        assert (gptq.round_layer(WEIGHT, None, GRIDS["w4a8"], signed)[1].scales < 0).any() == signed


def test_dead_inputs_and_zero_weights_stay_finite():
    x = X * (torch.arange(96) % 2)
    values = rounded(WEIGHT * (torch.arange(96) >= 32), statistics(x, x), "q4_0")[0]
    assert values.isfinite().all()
    assert values[:, :32].abs().max() < 1e-5


@pytest.mark.parametrize("width", [5, 24, 67])
def test_sums_that_are_taken_in_bands_are_the_whole_products(monkeypatch, width):
    monkeypatch.setattr(gptq, "LEAST_BAND", 7)
    x, f = torch.randn(2, 30, width, generator=torch.Generator().manual_seed(0))
    weights, statistics = torch.linspace(0.5, 2, 30), gptq.InputStatistics(width, on_cpu("fp32"))
    for end in 10, 20, 30:
        statistics.add(*(one[end - 10 : end] for one in (x, f, weights)))
        torch.testing.assert_close(statistics.gram, x[:end].T * weights[:end] @ x[:end])
    torch.testing.assert_close(statistics.drift, (f - x).T * weights @ x)
