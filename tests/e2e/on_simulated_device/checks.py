"""Tests that need a process of their own, with the simulated cuda device. test_simulation.py runs them."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hwqat.backend import discovery
from hwqat.grids.schemes import GRIDS, grid_of, make_scheme
from hwqat.plugin import fake_quantize_activations
from hwqat_gpu.input_rounding import InputRounding

DEFINITIONS = {
    "quantize_weight": lambda x, scheme, dtype: grid_of(scheme).encode(x).dequantize(dtype),
    "quantize_activations": fake_quantize_activations,
}
FLOATS = st.sampled_from([torch.float32, torch.bfloat16])


@pytest.fixture(scope="module")
def backend():
    return discovery.select("cuda")


def test_the_device_is_not_the_host_and_says_that_it_is_simulated(backend):
    x = torch.ones(3, device=backend.device)
    assert "simulated" in backend.probe.devices[0]
    assert (x * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]
    for mix in (torch.add, torch.dot, lambda a, b: torch.cat([a, b])):
        with pytest.raises(RuntimeError, match="same device"):
            mix(x, torch.ones(3))
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3)[x.long()]
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


def test_float64_is_refused(backend):
    x = torch.ones(3, device=backend.device)
    for widen in (x.double, lambda: x.sum(dtype=torch.float64), lambda: x.cpu().double().to(x.device)):
        with pytest.raises(RuntimeError, match="float64"):
            widen()


def test_tied_weights_survive_moving_copying_and_saving(backend):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    expected = model[0].weight.tolist()
    model = copy.deepcopy(model.to(backend.device))
    assert model[1].weight is model[0].weight
    torch.save(model.state_dict(), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu")["1.weight"].tolist() == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    name=st.sampled_from(["w4a8", "w4a16", "w8a8"]),
    shape=st.tuples(st.integers(1, 40), st.integers(1, 5), st.sampled_from([1, 7, 32, 64, 200, 1100])),
    dtypes=st.tuples(FLOATS, FLOATS, FLOATS | st.just(torch.float16)),
    size=st.sampled_from([0, 1e-30, 1e-6, 1, 1e3, 1e30]),
    ties=st.booleans(),
    seed=st.integers(0, 999),
)
def test_interpreted_triton_kernels_equal_the_reference(backend, name, shape, dtypes, size, ties, seed):
    (rows, groups, group_size), (source, dtype, scale_dtype) = shape, dtypes
    generator, shape = torch.Generator().manual_seed(seed), (rows, groups * group_size)
    x = (
        torch.randint(-15, 16, shape, generator=generator) / 2
        if ties
        else torch.randn(shape, generator=generator)
    )
    x = (x * size).to(source)
    scheme = make_scheme(name, group_size if GRIDS[name].scheme.group_size else None, scale_dtype)
    offer = backend.quant_kernels(scheme, shape[1], rows, dtype)
    for kernel in ["quantize_weight"] + ["quantize_activations"] * bool(scheme.activations):
        expected, codes = DEFINITIONS[kernel](x, scheme, dtype), getattr(offer, kernel)(x.to(backend.device))
        torch.testing.assert_close(offer.dequantize(codes).cpu(), expected, rtol=0, atol=0, equal_nan=True)
    if scheme.activations:
        result = InputRounding.of(scheme, dtype, in_triton=True).values(x.to(backend.device)).cpu()
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_triton_kernels_do_not_hide_a_nan(backend):
    x = torch.ones(2, 32)
    x[0, 5] = torch.nan
    offer = backend.quant_kernels(make_scheme("w4a8"), 32, 2, torch.bfloat16)
    rounded = InputRounding.of(make_scheme("w4a8"), torch.bfloat16, in_triton=True).values
    assert rounded(x.to(backend.device)).isnan().any(1).tolist() == [True, False]
    for kernel in (offer.quantize_weight, offer.quantize_activations):
        assert kernel(x.to(backend.device)).scales.isnan().any(1).tolist() == [True, False]


def test_a_view_that_is_larger_than_its_storage_counts_as_a_copy(backend):
    values, first = torch.ones(2**18, device=backend.device), torch.tensor([0], device=backend.device)
    backend.reset_peak_memory()
    values[:2048].unfold(0, 1024, 1).index_select(0, first)
    assert backend.memory_stats().peak_allocated > 4 * 1024**2
    with pytest.raises(torch.OutOfMemoryError):
        values.unfold(0, 2**17, 1).index_select(0, first)
