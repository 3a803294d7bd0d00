"""llama.cpp's grids and blocks, against the gguf package's reading of them."""

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hwqat.grids.codebook import CodebookGrid
from hwqat.grids.k_quants import Multiples
from hwqat.grids.schemes import grid_of, make_scheme
from hwqat.grids.tensors import QuantParams
from hwqat.targets.gguf.blocks import LAYOUTS, from_blocks, to_blocks

EVEN = torch.ones(512)


def grid_named(name):
    return grid_of(make_scheme(name))


def kind(name):
    return gguf.GGMLQuantizationType[name.upper()]


def awkward(seed, size=0.02):
    """With groups of very different sizes, rows of one sign, a constant one and one of zeros."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(8, 32, 16, generator=generator) * torch.randn(8, 32, 1, generator=generator).exp() * size
    x[0], x[1], x[2], x[3], x[4, :3] = x[0].abs(), -x[1].abs(), size, 0, 0
    return x.flatten(1)


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([1e-7, 1e-4, 0.02, 30.0]), st.sampled_from([None, 0, 0.05]))
def test_the_gguf_package_reads_our_blocks_as_our_weights(name, seed, size, drift):
    """Rounded to nearest, searched, and with the scales moved as training moves them."""
    grid, x, params = grid_named(name), awkward(seed, size), None
    if drift is not None:
        params = grid.search(x, EVEN, signed=True)
        moved = params.scales * (
            1 + drift * torch.randn(params.scales.shape, generator=torch.manual_seed(seed))
        )
        assert torch.equal(grid.storable(params.scales), params.scales)
        params = QuantParams(params.steps, grid.storable(moved), params.zero_points)
    weight = grid.encode(x, params)
    blocks = to_blocks(weight, grid)
    assert torch.equal(
        torch.from_numpy(gguf.dequantize(blocks.numpy(), kind(name))), weight.dequantize(torch.float32)
    )
    assert from_blocks(blocks, grid).equals(weight)
    assert blocks.numel() * 8 == x.numel() * grid.bits_per_weight(512)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_rounded_to_nearest_a_plain_block_is_llama_cpps_own(name):
    x, grid = awkward(0), grid_named(name)
    theirs = gguf.dequantize(gguf.quantize(x.numpy(), kind(name)), kind(name))
    assert torch.equal(grid.encode(x).dequantize(torch.float32), torch.from_numpy(theirs))


@pytest.mark.parametrize("name", sorted([*LAYOUTS.keys() - {"q8_0"}, "mlx2", "mlx4", "mlx6"]))
def test_the_search_beats_the_range(name):
    grid, x = grid_named(name), 0.02 * torch.randn(16, 512, generator=torch.Generator().manual_seed(0))
    plain, searched = (
        grid.encode(x, params).dequantize(x.dtype) for params in (None, grid.search(x, EVEN, True))
    )
    assert (searched - x).norm() < 0.97 * (plain - x).norm() < x.norm() * 2.3 * 0.5**grid.scheme.weight_bits


@given(
    st.lists(st.floats(-1024, 1024, width=32), min_size=8, max_size=8),
    st.sampled_from(
        [Multiples(8, 6, True), Multiples(8, 8, True), Multiples(8, 4, False), Multiples(8, 6, False, True)]
    ),
)
def test_two_levels_of_scales_come_apart_again_exactly(values, multiples):
    for stored in multiples.around(torch.tensor([values])):
        assert torch.equal(multiples.nearest(stored), stored)
        assert multiples.has_zero or stored.all()


def test_the_look_up_of_iq4_is_the_search_of_its_table():
    grid, x = grid_named("iq4_nl"), torch.arange(-1200, 1200) / 8
    assert torch.equal(grid.nearest(x), CodebookGrid.nearest(grid, x))
