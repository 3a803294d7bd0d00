"""The Triton kernels in a GPU's tiles, which the simulation would enlarge. test_simulation.py runs these."""

import pytest
import torch

from hwqat.backend import discovery
from hwqat.grids.i_quants import FORMATS
from hwqat.grids.residuals import nearest_level
from hwqat.grids.schemes import GRIDS, grid_of, make_scheme
from hwqat.kernels.layer_trial import FOR_TRAINING, LayerTrial
from hwqat.kernels.solver_trial import SolverTrial


@pytest.fixture(scope="module")
def backend():
    return discovery.select("cuda")


@pytest.fixture(autouse=True)
def gpu_tiles(backend, monkeypatch):
    from hwqat_gpu import triton_codes, triton_kernel, triton_packed, triton_solver, triton_vectors

    for module in triton_codes, triton_kernel, triton_packed, triton_solver, triton_vectors:
        monkeypatch.setattr(module, "tile", lambda count, on_gpu, most=0: on_gpu)


@pytest.mark.parametrize(
    ("kernel", "sizes"),
    [
        ("add_products", {"outputs": 130, "groups": 9}),
        ("residual_sums", {"outputs": 23}),
        ("residual_sums", {"outputs": 1, "groups": 1, "group_size": 2100}),
        ("round_columns", {"columns": 5}),
        ("round_vectors", {"matrices": 1, "outputs": 130, "groups": 2}),
    ],
)
def test_solver_kernels_pass_their_trial(backend, kernel, sizes):
    assert (
        SolverTrial(torch.bfloat16, backend.device, **sizes).fault(backend.solver_kernels(), kernel) is None
    )


def test_a_gram_matrix_stays_positive_semi_definite_and_its_upper_tiles_are_skipped(backend):
    random = torch.Generator().manual_seed(0)
    x, weights = torch.randn(9, 130, generator=random), torch.rand(9, generator=random)
    sums = torch.zeros(130, 130, device=backend.device)
    backend.solver_kernels().add_products(sums, None, x.to(backend.device), weights.to(backend.device))
    values = torch.linalg.eigvalsh(sums.cpu().double())
    assert values[0] > -1e-6 * values[-1]
    assert not sums[:128, 128:].any()


@pytest.mark.parametrize("name", ["w4a16", "mlx8", "iq4_nl", "nvfp4", "fp8"])
def test_ties_and_their_neighbours_take_the_references_levels(backend, name):
    levels = torch.tensor(GRIDS[name].levels, dtype=torch.float32)
    ties = (levels[1:] + levels[:-1]) / 2
    x = torch.cat([ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1]), 1e9 * levels]).view(
        1, 1, -1
    )
    given = torch.zeros_like(x), x, torch.zeros(1, 1, 1), torch.ones_like(x)
    given = [one.to(backend.device) for one in given]
    errors = backend.solver_kernels().round_columns(*given, None, GRIDS[name].levels)
    assert torch.equal(-errors.cpu(), nearest_level(x, GRIDS[name].levels))


@pytest.mark.parametrize(
    ("name", "group_size", "width", "dtype"),
    [
        ("q5_k", None, 512, torch.bfloat16),
        ("iq4_nl", None, 288, torch.float32),
        ("iq3_xxs", None, 256, torch.bfloat16),
        ("mlx3", 128, 384, torch.bfloat16),
        ("w6a16", 20, 300, torch.float32),
        ("w8a16", None, 131, torch.bfloat16),
    ],
)
def test_layer_kernels_pass_their_trial(backend, name, group_size, width, dtype):
    scheme = make_scheme(name, group_size, dtype)
    kernels, trial = (
        backend.quant_kernels(scheme, width, 70, dtype),
        LayerTrial(dtype, backend.device, grid_of(scheme), 70, width),
    )
    faults = {kernel: trial.fault(kernels, kernel) for kernel in FOR_TRAINING if getattr(kernels, kernel)}
    assert faults.keys() >= {"packed_linear", "dequantize", "scale_gradient"}
    assert not any(faults.values()), faults


@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q5_1", "q6_k", "q8_0", "iq4_xs", "mlx8"])
def test_a_packed_layer_keeps_each_weight_exactly_in_its_own_number_of_bits(backend, name):
    grid = grid_of(scheme := make_scheme(name))
    weight = grid.encode(torch.randn(8, 256, generator=torch.Generator().manual_seed(0)))
    given, pack = (
        weight.to(backend.device),
        backend.quant_kernels(scheme, 256, 8, torch.float32).packed_linear,
    )
    pack(given)  # which may upload a table
    before = backend.memory_stats().allocated
    layer = pack(given)
    assert backend.memory_stats().allocated - before == 256 * scheme.weight_bits
    assert torch.equal(layer(torch.eye(256, device=backend.device)).cpu().T, weight.dequantize(torch.float32))


@pytest.mark.parametrize("name", FORMATS)
def test_a_packed_layer_knows_the_values_of_each_codebook(backend, name):
    weight = GRIDS[name].encode(torch.randn(8, 256, generator=torch.Generator().manual_seed(0)))
    assert len(weight.codes.unique()) == len(GRIDS[name].levels)
    layer = backend.quant_kernels(make_scheme(name), 256, 8, torch.float32).packed_linear(
        weight.to(backend.device)
    )
    assert torch.equal(layer(torch.eye(256, device=backend.device)).cpu().T, weight.dequantize(torch.float32))


@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_k", "q6_k", "iq4_xs"])
def test_two_levels_of_scales_are_the_references_at_ties_and_at_the_ends_of_fp16(backend, name):
    grid, random = grid_of(make_scheme(name)), torch.Generator().manual_seed(0)
    sizes = torch.tensor([0, 1e-30, 2**-30, 2**-25, 1e-6, 1, 1e4, 1e9]).repeat(40).unsqueeze(1)
    x = torch.randint(-8, 9, (len(sizes), 32), generator=random) * sizes
    kernels, given = backend.quant_kernels(grid.scheme, 512, len(x), torch.float32), x.to(backend.device)
    assert torch.equal(kernels.storable_scales(given).cpu(), grid.storable(x))
    if not grid.scheme.symmetric:
        found = kernels.storable_offsets(torch.ones_like(given), given)
        assert torch.equal(found.cpu(), grid.storable_offsets(-x))
