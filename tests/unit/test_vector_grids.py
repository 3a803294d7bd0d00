"""llama.cpp's codebook grids, against the gguf package's reading of them and against an exhaustive search."""

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hwqat.calibration.gptq import round_alone, round_rows
from hwqat.calibration.statistics import LayerStatistics
from hwqat.grids.i_quants import FORMATS, OddMultiples
from hwqat.grids.tensors import QuantParams
from hwqat.kernels.solver import round_vectors
from hwqat.targets.gguf.blocks import from_blocks, to_blocks
from shortcuts import on_cpu
from unit.test_ggml_grids import awkward, grid_named, kind

pytestmark = pytest.mark.arithmetic


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=5)
@given(st.integers(0, 999), st.sampled_from([1e-7, 1e-4, 0.02, 30.0]), st.sampled_from([None, 0, 0.05]))
def test_the_gguf_package_reads_our_blocks_as_our_weights(name, seed, size, drift):
    """Rounded to nearest, searched, and with the units moved as training moves them."""
    grid, x, params = grid_named(name), awkward(seed, size), None
    if drift is not None:
        x, params = round_alone(x, torch.ones(512), grid, True, on_cpu().solver)
        assert torch.equal(grid.encode(x, params).dequantize(torch.float32), x)
        factors = (1 + drift * random(len(x), 2, seed=seed)).repeat_interleave(grid.multiples.count, 1)
        params = QuantParams(params.steps, grid.storable(params.scales * factors))
    blocks = to_blocks(weight := grid.encode(x, params), grid)
    theirs = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind(name)))
    assert torch.equal(theirs, weight.dequantize(torch.float32))
    assert from_blocks(blocks, grid).equals(weight)
    assert torch.equal(grid.unpack(grid.pack(weight.codes), 512), weight.codes)
    assert blocks.numel() * 8 == x.numel() * grid.bits_per_weight(512)


@given(
    st.lists(st.floats(0, 1024, width=32), min_size=8, max_size=8),
    st.sampled_from([3, 4]),
    st.floats(0.9, 1.1),
)
def test_a_blocks_multiples_stay_as_they_are_when_its_unit_is_trained(values, bits, factor):
    multiples = OddMultiples(8, bits, signed=False, factor=1 / 8)
    stored = multiples.nearest(torch.tensor([[1.0, *values[1:]]]))
    assert torch.equal(multiples.nearest(stored), stored)
    assert torch.equal(multiples.split(stored * factor)[1], multiples.split(stored)[1])


@pytest.mark.parametrize("name", ["iq1_m", "iq2_xxs", "iq2_s"])
def test_the_search_is_about_as_good_as_trying_every_entry_with_every_allowed_sign(name):
    (codebook,) = grid_named(name).codebooks
    entries, signs = codebook.entries.float(), 1 - 2.0 * (torch.arange(256)[:, None] >> torch.arange(8) & 1)
    signs = {"none": signs[:1], "free": signs, "even": signs[signs.prod(1) > 0]}[codebook.signs]
    every, x = (entries[:, None] * signs).flatten(0, 1), random(1, 8, 40) * entries.square().mean().sqrt()
    importance = random(1, 8, seed=1).exp()
    least = torch.cdist(x[0].T * importance.sqrt(), every * importance.sqrt()).amin(1).square()
    slack = 1.04 if codebook.signs == "even" else 1.001  # there, the sign to change is chosen first
    for kernel in round_vectors, on_cpu().solver.round_vectors:
        assert 0.999 * least.sum() < kernel(x, importance, None, codebook)[1].sum() < slack * least.sum()
    nearest = (codebook.nearest(x[0].T.contiguous()) - x[0].T).square().sum()
    assert nearest < 1.02 * torch.cdist(x[0].T, every).amin(1).square().sum()


def solved(weights, inputs, grid):
    context = on_cpu("fp32")
    sums = LayerStatistics(weights, context)
    for place, x in enumerate(inputs):
        sums.add(x, matrix=place)
    return round_rows(*sums.solve(grid.rounded_together), grid, True, context.solver)


@pytest.mark.parametrize("name", FORMATS)
def test_passing_errors_on_brings_the_output_closer_than_a_search_alone(name):
    grid, weight = grid_named(name), 0.1 * random(16, 512)
    x = random(2000, 512, seed=1) @ random(512, 512, seed=2) * random(512, seed=3).div(2).exp()
    values, params = solved(weight[None], [x], grid)
    assert torch.equal(grid.storable(params.scales), params.scales)
    assert torch.equal(grid.encode(values, params).dequantize(torch.float32), values)
    alone = round_alone(weight, x.square().mean(0), grid, True, on_cpu().solver)[0]
    plain = grid.encode(weight).dequantize(torch.float32)
    errors = [(x @ (one - weight).T).norm() for one in (values, alone, plain)]
    assert errors[0] < 0.92 * errors[1] < 0.85 * errors[2]


def test_errors_pass_between_the_runs_of_a_group():
    """Each input has a twin in the next run, and no relative in any other group."""
    grid, weight, x = grid_named("iq3_xxs"), random(16, 256), random(2000, 16, 1, 8, seed=1)
    x = (x + 0.1 * random(2000, 16, 2, 8, seed=2)).flatten(1)
    alone = round_alone(weight, torch.ones(256), grid, True, on_cpu().solver)[0]
    assert (x @ (solved(weight[None], [x], grid)[0] - weight).T).norm() < 0.85 * (
        x @ (alone - weight).T
    ).norm()


def test_matrices_that_are_solved_together_get_what_each_gets_alone():
    grid, weights = grid_named("iq2_xs"), random(2, 5, 256)
    inputs = [random(600, 256, seed=seed) * random(256, seed=seed + 2).exp() for seed in (1, 2)]
    alone = torch.cat([solved(weight[None], [x], grid)[0] for weight, x in zip(weights, inputs, strict=True)])
    assert (solved(weights, inputs, grid)[0] == alone).float().mean() > 0.95


def test_dead_inputs_and_zero_weights_stay_finite():
    weight, x = random(4, 512) * (torch.arange(512) >= 288), random(600, 512) * (torch.arange(512) % 2)
    values = solved(weight[None], [x], grid_named("iq2_xxs"))[0]
    assert values.isfinite().all()
    assert values[:, :256].abs().max() < 0.1
