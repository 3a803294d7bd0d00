"""Error-compensated rounding, against the textbook algorithm and against plain rounding."""

import pytest
import torch

from hwqat.backend.discovery import select
from hwqat.calibration import gptq
from hwqat.grids import reference
from hwqat.grids.schemes import SCHEMES, make_scheme
from hwqat.kernels.device import Plan

pytestmark = pytest.mark.arithmetic

GENERATOR = torch.Generator().manual_seed(0)
WEIGHT = torch.randn(32, 96, generator=GENERATOR) * 0.1
X = (
    torch.randn(2000, 96, generator=GENERATOR)
    @ torch.randn(96, 96, generator=GENERATOR)
    * torch.linspace(0.2, 2, 96)
)


def statistics(x, f):
    sums = gptq.InputStatistics(96, Plan(select("cpu"), "fp32"))
    sums.add(x, f)
    return sums


def dequantized(rounding, scheme):
    grid = rounding.scales, rounding.scales, rounding.zero_points
    return reference.quantize_on_grid(rounding.weight, scheme, *grid).dequantize(torch.float32)


def test_the_codes_are_those_of_the_textbook_algorithm():
    scheme, sums = make_scheme("w4a16"), statistics(X, X)
    rounding = gptq.round_layer(WEIGHT, sums, scheme, signed=True)
    hessian = sums.gram.double() + gptq.DAMPING * sums.gram.diagonal().mean() * torch.eye(96)
    inverse, weight, expected = hessian.inverse(), WEIGHT.double(), torch.empty(32, 96)
    for j in hessian.diagonal().argsort(descending=True):
        scale = rounding.scales[:, j // 32]
        expected[:, j] = (weight[:, j] / scale).round().clamp(-8, 7) * scale
        weight = weight - torch.outer((weight[:, j] - expected[:, j]) / inverse[j, j], inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    assert torch.equal(dequantized(rounding, scheme), expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", [*SCHEMES, "w3a16-asym"])
def test_the_output_is_closer_than_with_plain_rounding(name, transposed):
    scheme = make_scheme(name, scale_dtype=torch.bfloat16)
    rounding = gptq.round_layer(WEIGHT, statistics(X, X), scheme, True, transposed)
    assert torch.equal(rounding.scales, reference.storable_scales(rounding.scales, scheme))
    plain = reference.fake_quantize_weight(WEIGHT.T if transposed else WEIGHT, scheme, torch.float32)
    ours, theirs = (
        (X @ ((q.T if transposed else q) - WEIGHT).T).norm() for q in (dequantized(rounding, scheme), plain)
    )
    assert ours < 0.8 * theirs


def test_an_error_in_the_inputs_is_partly_undone():
    scheme, drifted = make_scheme("w8a16"), 0.9 * X
    rounded = dequantized(gptq.round_layer(WEIGHT, statistics(drifted, X), scheme, True), scheme)
    assert (drifted @ rounded.T - X @ WEIGHT.T).norm() < 0.6 * ((drifted - X) @ WEIGHT.T).norm()


def test_scales_are_negative_only_where_that_is_allowed():
    for signed in True, False:
        assert (gptq.round_layer(WEIGHT, None, make_scheme("w4a8"), signed).scales < 0).any() == signed


def test_dead_inputs_and_zero_weights_stay_finite():
    x, scheme = X * (torch.arange(96) % 2), make_scheme("q4_0")
    rounded = dequantized(
        gptq.round_layer(WEIGHT * (torch.arange(96) >= 32), statistics(x, x), scheme, True), scheme
    )
    assert rounded.isfinite().all()
    assert rounded[:, :32].abs().max() < 1e-5
