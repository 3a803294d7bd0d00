"""The reference arithmetic, against torchao and compressed-tensors."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from hypothesis import given
from hypothesis import strategies as st
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.qat import QATConfig

from hwqat.grids.schemes import make_scheme
from hwqat.plugin import fake_quantize_activations
from shortcuts import fake_quantize_weight, quantize_weight


def torchao_layer(weight, group, qat):
    model = torch.nn.Sequential(torch.nn.Linear(*reversed(weight.shape), bias=False))
    model[0].weight.data = weight.clone()
    config = Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4, weight_granularity=PerGroup(group)
    )
    quantize_(model, QATConfig(config, step="prepare") if qat else config)
    return model[0]


@given(st.integers(0, 99), st.sampled_from([16, 32, 64]), st.floats(1e-3, 1e3))
def test_w4a8_codes_and_scales_equal_torchaos(seed, group, size):
    weight = torch.randn(8, 128, generator=torch.Generator().manual_seed(seed)) * size
    ours, theirs = (
        quantize_weight(weight, make_scheme("w4a8", group)),
        torchao_layer(weight, group, False),
    )
    assert torch.equal(ours.codes, theirs.weight.qdata)
    assert torch.equal(ours.scales, theirs.weight.scale)


@given(st.integers(0, 99), st.floats(-5, 5))
def test_w4a8_fake_quantization_equals_torchaos_qat(seed, shift):
    weight, x = torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(seed))
    scheme, theirs = make_scheme("w4a8"), torchao_layer(weight, 32, qat=True)
    assert torch.equal(
        fake_quantize_weight(weight, scheme, torch.float32), theirs.weight_fake_quantizer(weight)
    )
    assert torch.equal(
        fake_quantize_activations(x + shift, scheme, torch.float32),
        theirs.activation_fake_quantizer(x + shift),
    )


def test_w8a8_activations_agree_with_compressed_tensors_but_for_the_tie_at_the_extreme():
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    args = QuantizationArgs(num_bits=8, strategy="token", dynamic=True, symmetric=True)
    scale, zero = compute_dynamic_scales_and_zp(x, args, torch.nn.Identity())
    ours = fake_quantize_activations(x, make_scheme("w8a8"), torch.float32)
    extreme = x.abs() == x.abs().amax(-1, keepdim=True)
    assert torch.equal(ours[~extreme], fake_quantize(x, scale, zero, args)[~extreme])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_zeros_stay_zeros_at_every_scale_dtype(dtype):
    quantized = quantize_weight(torch.zeros(2, 32), make_scheme("w4a16", scale_dtype=dtype))
    assert quantized.scales.dtype == dtype
    assert (quantized.scales > 0).all()
    assert not quantized.codes.any()
