"""Gradients of the QAT layers, against a straight-through estimator written in plain autograd."""

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from hwqat.grids.layout import WeightLayout
from hwqat.grids.schemes import grid_of, make_scheme
from hwqat.grids.tensors import QuantParams
from hwqat.layers.code_cache import keeping_codes
from hwqat.layers.lora import Adapter
from hwqat.layers.qat_linear import QatLinear
from hwqat.plugin import fake_quantize_activations
from shortcuts import fake_quantize_weight, on_cpu

pytestmark = pytest.mark.arithmetic


def straight_through(x, rounded):
    return rounded + (x - x.detach())


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize(("name", "transposed"), [("w4a8", False), ("w8a8", False), ("w4a16", True)])
def test_gradients_pass_straight_through_the_rounding(name, transposed, adapted):
    torch.manual_seed(0)
    scheme, layer = make_scheme(name), Conv1D(32, 64) if transposed else torch.nn.Linear(64, 32)
    x, a, b = (torch.randn(shape, requires_grad=True) for shape in [(3, 5, 64), (4, 64), (32, 4)])
    inputs = [x, layer.bias, a, b] if adapted else [x, layer.bias, layer.weight]
    layer.weight.requires_grad_(not adapted)
    kernels = on_cpu().kernels.for_layer(scheme, WeightLayout(layer.weight.shape, transposed, transposed))
    ours = QatLinear(layer, kernels)(x, Adapter(a, b, 0.5) if adapted else None)

    update = 0.5 * adapted * b @ a
    weight = layer.weight + (update.T if transposed else update)
    weight = straight_through(weight, fake_quantize_weight(weight, scheme, torch.float32))
    rounded = fake_quantize_activations(x.detach().flatten(0, 1), scheme, torch.float32)
    theirs = straight_through(x, rounded.view_as(x)) @ (weight if transposed else weight.T) + layer.bias
    grad = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    found, expected = (torch.autograd.grad(y, inputs, grad) for y in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("name", ["w4a16", "w4a16-asym", "w8a16", "q4_0"])
def test_learnt_scales_get_the_gradient_that_autograd_gives(name, native, by_row):
    torch.manual_seed(0)
    scheme, plain, x = make_scheme(name), torch.nn.Linear(64, 32, bias=False), torch.randn(5, 64)
    grid = grid_of(scheme)
    layer = QatLinear(
        plain, on_cpu(native=native).kernels.for_layer(scheme, WeightLayout(plain.weight.shape))
    )
    layer.add_params("weight", x.device)
    layer.set_params("weight", grid.params_by_range(plain.weight))
    layer.learn_scales("gains" if by_row else "scales")
    layer.scales.data.normal_(std=0.003)

    scales, params = layer.learnt_scales(), layer.params()
    units = grid.encode(plain.weight, QuantParams(params.steps, torch.ones_like(scales), params.zero_points))
    weight = grid.groups(units.dequantize(torch.float32)) * straight_through(scales, params.scales)[..., None]
    ours, theirs, grad = layer(x), x @ weight.flatten(1).T, torch.randn(5, 32)
    torch.testing.assert_close(ours, theirs)
    found, expected = (torch.autograd.grad(y, layer.scales, grad) for y in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def qat_layers(count, scheme="w4a8"):
    kernels = on_cpu().kernels.for_layer(make_scheme(scheme), WeightLayout(torch.Size([128, 64])))
    return [QatLinear(torch.nn.Linear(64, 128), kernels) for _ in range(count)]


@pytest.mark.parametrize(("scheme", "ratio"), [("w4a8", 0.3), ("w8a8", 0.3), ("w4a16", 1)])
def test_layers_that_share_an_input_keep_at_most_this_share_of_what_float_ones_do(scheme, ratio):
    x = torch.randn(2, 8, 64, requires_grad=True)

    def kept(layers):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            sum(layer(x) for layer in layers)
        weights = {layer.weight.data_ptr() for layer in layers}
        return sum({t.data_ptr(): t.nbytes for t in saved if t.data_ptr() not in weights}.values())

    assert 0 < kept(qat_layers(3, scheme)) <= ratio * kept([torch.nn.Linear(64, 128) for _ in range(3)])


def test_an_input_is_quantized_anew_once_it_has_changed_or_for_another_scheme():
    (one,), (other,), x = qat_layers(1), qat_layers(1, "w8a8"), torch.randn(4, 64)
    one(x)
    assert torch.equal(other(x), other(x.clone()))
    assert torch.equal(other(x.neg_()), other(x.clone()))


def test_codes_are_kept_only_while_the_caller_vouches_and_go_with_the_last_backward_pass():
    (layer,), x = qat_layers(1), torch.randn(4, 64, requires_grad=True)
    with keeping_codes([layer]) as kept:
        layer(x).sum().backward()
        assert len(kept.codes) == 1
        kept.last_pass = True
        before = layer(x)
        before.sum().backward()
        assert not kept.codes
    layer.weight.data.mul_(2)
    torch.testing.assert_close(layer(x) - layer.bias, 2 * (before - layer.bias))
