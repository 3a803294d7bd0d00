"""Gradients of the QAT layers, against a straight-through estimator written in plain autograd."""

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from hwqat.backend.discovery import select
from hwqat.backend.plan import Plan
from hwqat.quant import reference
from hwqat.quant.kernels import KernelChooser
from hwqat.quant.qat import Adapter, QatLinear
from hwqat.quant.schemes import make_scheme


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
    kernels = KernelChooser(Plan(select("cpu"), "fp32")).choose(scheme, *layer.weight.shape)
    ours = QatLinear(layer, kernels)(x, Adapter(a, b, 0.5) if adapted else None)

    update = 0.5 * adapted * b @ a
    weight = layer.weight + (update.T if transposed else update)
    weight = straight_through(weight, reference.fake_quantize_weight(weight, scheme, torch.float32))
    rounded = reference.fake_quantize_activations(x.detach().flatten(0, 1), scheme, torch.float32)
    theirs = straight_through(x, rounded.view_as(x)) @ (weight if transposed else weight.T) + layer.bias
    grad = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    found, expected = (torch.autograd.grad(y, inputs, grad) for y in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_no_more_is_kept_for_the_backward_pass_than_by_a_float_layer():
    layer, x = torch.nn.Linear(64, 128), torch.randn(16, 64, requires_grad=True)
    kernels = KernelChooser(Plan(select("cpu"), "fp32")).choose(make_scheme("w4a8"), 128, 64)

    def kept(module):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            module(x)
        return sum(t.nbytes for t in saved if t.data_ptr() != layer.weight.data_ptr())

    assert 0 < kept(QatLinear(layer, kernels)) <= kept(layer)
