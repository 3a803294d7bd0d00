"""The int8 gradients against the exact ones."""

import pytest
import torch

from hwqat.grids.schemes import make_scheme
from hwqat.plugin import int8_input_gradient, int8_weight_gradient, quantize_activations
from hwqat_gpu import int8
from shortcuts import quantize_weight

DRAWS = 400


@pytest.fixture(params=["w4a8", "w8a8"])
def layer(request):
    """Tokens and rows of very different sizes, and a gradient that is mostly smaller than a step."""
    torch.manual_seed(0)
    scheme = make_scheme(request.param)
    x = quantize_activations((torch.randn(24, 64) + 1) * torch.logspace(-1, 1, 24)[:, None], scheme)
    weight = quantize_weight(torch.randn(40, 64) * torch.logspace(-2, 0, 40)[:, None], scheme)
    return scheme, x, weight, torch.randn(24, 40) ** 5


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


def test_both_gradients_are_close_and_unbiased(layer):
    scheme, x, weight, grad = layer
    for draw, exact in (
        (
            lambda: int8_input_gradient(grad, weight, torch.rand(168), scheme),
            grad @ weight.dequantize(torch.float32),
        ),
        (lambda: int8_weight_gradient(grad, x, torch.rand(64)), grad.T @ x.dequantize(torch.float32)),
    ):
        draws = torch.stack([draw() for _ in range(DRAWS)])
        noise = sum(error(one, exact) for one in draws) / DRAWS
        assert 0 < noise < 0.03
        assert error(draws.mean(0), exact) < 2 * noise / DRAWS**0.5  # a bias would not average out


def test_the_gpus_padded_matmul_is_exact(monkeypatch):
    monkeypatch.setattr(int8, "MAX_DEPTH", 16)
    a, b = torch.randint(-128, 128, (2, 37, 37), dtype=torch.int8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(int8.matmul(a[:5], b[:, :3]), a[:5].float() @ b[:, :3].float())
