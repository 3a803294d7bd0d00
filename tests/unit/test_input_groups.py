"""FP4 and FP8 activations in groups, FP8 blocks of weights, and the scales stored for activations."""

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from hypothesis import given
from hypothesis import strategies as st

from hwqat.calibration.activation_scales import input_scale
from hwqat.grids import tensors
from hwqat.grids.input_groups import fake_quantize_groups
from hwqat.grids.layout import WeightLayout
from hwqat.grids.schemes import grid_of, make_scheme
from hwqat_cpu.dispatch import all_quant_kernels
from hwqat_cpu.library import libraries
from shortcuts import on_cpu

PRESETS = {"nvfp4-w4a4": "NVFP4", "mxfp4-w4a4": "MXFP4", "fp8-block": "FP8_BLOCK"}


@st.composite
def activations(draw, least=-3):
    """Values of bf16, among which ties are common, with a few channels far above the rest."""
    chance = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    x = torch.randn(5, 256, generator=chance) * 2.0 ** draw(st.integers(least, 4))
    x[:, :: draw(st.integers(17, 99))] *= draw(st.sampled_from([1, 30]))
    return x.bfloat16().float()


@pytest.mark.parametrize("name", PRESETS)
@given(activations(), st.sampled_from([0.5, 1.0, 16.0]))
def test_rounded_inputs_are_those_of_compressed_tensors(name, x, stored):
    args = preset_name_to_scheme(PRESETS[name], []).input_activations
    scale = torch.tensor([stored]) if name == "nvfp4-w4a4" else None
    theirs = fake_quantize(x, *compute_dynamic_scales_and_zp(x, args, None, scale), args, global_scale=scale)
    differs = fake_quantize_groups(x, make_scheme(name), scale, torch.float32) != theirs
    # Under NVFP4 it divides where vLLM multiplies by an inverse, so a tie may fall to the other side.
    assert differs.float().mean() <= (0.03 if scale is not None else 0)


@pytest.mark.arithmetic
@pytest.mark.parametrize("name", PRESETS)
@given(activations(least=-130), st.sampled_from([2.0**-4, 1.0, 2.0**14]))
def test_the_c_kernels_round_inputs_to_the_last_bit(name, x, stored):
    scheme, scale = make_scheme(name), torch.tensor([stored])
    x[0, :128], x[1, 0] = 0, 2.0**100
    for library in libraries():
        kernel = all_quant_kernels(library, scheme, 256, torch.float32, torch.mm).fake_quantize_groups
        assert torch.equal(kernel(x, scale), fake_quantize_groups(x, scheme, scale, torch.float32))
        assert kernel(torch.full_like(x, torch.nan), scale).isnan().all()


def test_each_square_of_fp8_weights_has_the_least_power_of_two_that_clips_none(monkeypatch):
    monkeypatch.setattr(tensors, "WEIGHTS_AT_ONCE", 50 * 256)  # slices that cut through the squares
    weight = (
        torch.randn(300, 256, generator=torch.Generator().manual_seed(0))
        * torch.logspace(-2, 1, 300)[:, None]
    )
    found = grid_of(make_scheme("fp8-block")).encode_by_rows(weight).dequantize(torch.float32)
    for ours, rows in zip(found.split(128), weight.split(128), strict=True):
        for own, square in zip(ours.split(128, 1), rows.split(128, 1), strict=True):
            scale = (square.abs().max() / 448).log2().ceil().exp2()
            assert torch.equal(own, (square / scale).to(torch.float8_e4m3fn).float() * scale)


@pytest.mark.parametrize(("size", "largest", "room"), [(1e-3, 1e-3, 8), (1e3, 1e3, 8), (0.05, 5e3, 1)])
def test_the_stored_scale_clips_nothing_and_leaves_the_room_that_faint_groups_allow(size, largest, room):
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) * size
    x[0, 0] = 5 * largest
    kernels = on_cpu().kernels.for_layer(make_scheme("nvfp4-w4a4"), WeightLayout(x.shape))
    reach = 448 * 6 / float(input_scale(kernels, x.split(16)))
    assert room <= reach / float(x.abs().max()) < 2 * room
