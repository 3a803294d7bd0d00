"""The damping of Gram matrices, against an eigendecomposition and on inputs that the sample lacks."""

import pytest
import torch

from hwqat.calibration.damping import COMMON_DIRECTIONS, LEAST, STRENGTH, damping
from hwqat.calibration.gptq import round_rows
from hwqat.calibration.statistics import LayerStatistics
from hwqat.grids.schemes import GRIDS
from shortcuts import on_cpu

pytestmark = pytest.mark.arithmetic
WIDTH = 192


def inputs(tokens, common=1.0):
    """Return inputs of unequal sizes, on top of four directions that all tokens share."""
    random = torch.Generator().manual_seed(0)
    directions = common * torch.randn(4, WIDTH, generator=random)
    own = torch.randn(tokens, WIDTH, generator=random) * torch.linspace(0.5, 2, WIDTH)
    return own + torch.randn(tokens, 4, generator=random) @ directions


def damped(x):
    """Return the damping that goes by the strength, without the least share of the mean."""
    gram = (x.T @ x).tril()[None]
    return damping(gram, torch.tensor([[float(len(x))]]), 1)[0] - LEAST * x.square().sum(0).mean()


def test_it_goes_by_the_energy_outside_the_strongest_directions():
    x = inputs(768).double()
    energies = x.square().sum(0)
    values, vectors = torch.linalg.eigh(x.T @ x / torch.outer(energies, energies).sqrt())
    own = energies * (vectors.square() * values)[:, :-COMMON_DIRECTIONS].sum(1)
    ratios = damped(x.float()) / ((WIDTH / 768) ** 0.5 * (own + own.median()))
    assert (ratios - 1).abs().mean() < 0.1


def test_directions_that_hold_nearly_all_energy_hardly_raise_it():
    assert damped(inputs(768, common=3)).mean() < 1.5 * damped(inputs(768, common=0)).mean()


def test_an_input_that_never_fired_is_damped_too():
    found = damped(inputs(768) * (torch.arange(WIDTH) > 0))
    assert found[0] == pytest.approx(float(found.median()) / 2, rel=0.05)


@pytest.mark.parametrize("width", [1, 5, 67])
@pytest.mark.parametrize("tokens", [0, 1, 3, 100])
def test_any_width_and_any_number_of_tokens_can_be_factorized(width, tokens):
    sums = LayerStatistics(torch.zeros(1, 1, width), on_cpu("fp32"))
    sums.add(inputs(tokens)[:, :width])
    assert sums.solve()[1].feed.isfinite().all()


def test_a_layer_that_is_rounded_on_few_tokens_does_better_on_others_with_it():
    x, context, grid = inputs(2000), on_cpu("fp32"), GRIDS["w3a16"]
    weight = torch.randn(1, 32, WIDTH, generator=torch.Generator().manual_seed(1))

    def loss(strength):
        (sums := LayerStatistics(weight, context, strength=strength)).add(x[:WIDTH])
        rounded = grid.encode(*round_rows(*sums.solve(), grid, True, context.solver))
        return (x[WIDTH:] @ (rounded.dequantize(torch.float32) - weight[0]).T).square().sum()

    assert loss(STRENGTH) < 0.6 * loss(0)
