"""Norms, attention, the loss and the decoder, in each instruction set. `make sanitize` runs these too."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hwqat.grids.schemes import grid_of, make_scheme
from hwqat.kernels import reference
from hwqat.kernels.model_trial import MODEL_KERNELS, ModelTrial
from hwqat_cpu import dispatch, library

HOST = torch.device("cpu")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])


@settings(max_examples=15)
@given(DTYPES, st.integers(1, 70), st.sampled_from([2, 20, 64, 72]), st.integers(1, 3), st.integers(1, 2))
def test_every_kernel_equals_the_reference_at_any_size(isa, dtype, tokens, size, sharing, kv_heads):
    trial, kernels = (
        ModelTrial(dtype, HOST, tokens, size, sharing * kv_heads, kv_heads),
        dispatch.all_model_kernels(isa),
    )
    assert not {name: fault for name in MODEL_KERNELS if (fault := trial.fault(kernels, name))}


@pytest.mark.parametrize("kernel", MODEL_KERNELS)
def test_threads_share_out_long_rows(isa, kernel, on_threads):
    trial = ModelTrial(torch.float32, HOST, 531, 32, 2, 1)
    assert on_threads(3, lambda: trial.fault(dispatch.all_model_kernels(isa), kernel)) is None


@pytest.mark.parametrize(("sharing", "size"), [(2, 64), (4, 64), (5, 20), (6, 72), (8, 128)])
def test_query_heads_that_share_a_cache_attend_to_it_together(isa, sharing, size, on_threads):
    trial = ModelTrial(torch.bfloat16, HOST, 21, size, 2 * sharing, 2)
    assert on_threads(3, lambda: trial.fault(dispatch.all_model_kernels(isa), "attention")) is None


@pytest.mark.dot_products
@pytest.mark.parametrize("name", ["w4a8", "w8a8", "w4a16", "q8_0"])
def test_the_decoder_runs_packed_layers(isa, name, on_threads):
    scheme = make_scheme(name, scale_dtype=torch.bfloat16)

    def packer(_, width):
        return dispatch.all_quant_kernels(isa, scheme, width, torch.float32, torch.mm).packed_linear

    trial = ModelTrial(torch.float32, HOST, packing=(grid_of(scheme), packer))
    assert on_threads(2, lambda: trial.fault(dispatch.all_model_kernels(isa), "decoder")) is None


def test_the_gate_is_right_over_the_whole_range_of_floats(isa):
    gate = torch.cat([torch.linspace(-59, 100, 10_001), torch.tensor([1e30, -1e30, float("nan")])])
    found = dispatch.all_model_kernels(isa).swiglu(gate, torch.ones_like(gate))
    expected = reference.swiglu(gate.double(), torch.ones_like(gate)).float()
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-30, equal_nan=True)


def test_equal_logits_have_no_kl_and_no_gradient(isa):
    logits = torch.randn(3, 5000, generator=torch.Generator().manual_seed(0)) * 5
    (_, kl), grad = dispatch.all_model_kernels(isa).token_losses(logits.clone(), torch.arange(3), logits, 1.0)
    assert kl == 0
    assert not grad.any()


def test_a_nan_reaches_the_loss_and_attentions_output(isa):
    kernels, x = dispatch.all_model_kernels(isa), torch.ones(1, 1, 3, 40)
    x[0, 0, 1, 7] = float("nan")
    assert kernels.attention(x, torch.ones_like(x), torch.ones_like(x), 1.0).isnan().any(-1).tolist() == [
        [[False, True, False]]
    ]
    assert kernels.token_losses(x[0, 0], torch.arange(3), None, 0.0)[0][0].isnan()


@pytest.mark.parametrize("target", [-1, 40])
def test_a_target_outside_the_vocabulary_is_refused(isa, target):
    with pytest.raises(ValueError, match="target"):
        dispatch.all_model_kernels(isa).token_losses(torch.ones(1, 40), torch.tensor([target]), None, 0.0)


INTEGERS = {"w4a8", "w8a8", "int8 gradients"}


@pytest.mark.parametrize(
    ("sets", "amx", "offered"),
    [
        ("portable avx2 avx512", False, INTEGERS | {"attention"}),
        ("portable avx2", False, INTEGERS | {"attention"}),
        ("portable avx2 avxvnni", False, INTEGERS | {"attention"}),
        ("portable dotprod i8mm", False, INTEGERS),
        ("portable avx2 avx512", True, set()),
        ("portable", False, set()),
    ],
)
def test_matmuls_in_c_are_offered_only_where_they_outrun_torch(monkeypatch, sets, amx, offered):
    monkeypatch.delenv(library.LIMIT, raising=False)
    built = [SimpleNamespace(name=name, instruction_set=name) for name in sets.split()]
    monkeypatch.setattr(dispatch, "libraries", lambda: built)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": amx})
    w4a8, w8a8 = (
        dispatch.quant_kernels(make_scheme(name), 64, torch.bfloat16, torch.mm) for name in ("w4a8", "w8a8")
    )
    model = dispatch.model_kernels(torch.bfloat16)
    kernels = {"w4a8": w4a8.integer_product, "w8a8": w8a8.integer_product, "attention": model.attention}
    kernels["int8 gradients"] = w4a8.int8_input_gradient
    assert {name for name, kernel in kernels.items() if kernel} == offered
    assert [one.name for one in w8a8.variants if one.integer_product] == [one.name for one in built]
    assert [one.name for one in model.variants if one.attention] == [one.name for one in built]
