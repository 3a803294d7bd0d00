"""Rows of an attention head that make up for each other's rounding errors."""

from functools import partial

import pytest
import torch

from hwqat.calibration import gptq
from hwqat.calibration.attention_heads import head_grams, round_heads, share_left
from hwqat.calibration.block_sequence import BlockSequence
from hwqat.calibration.error_weights import ErrorWeights
from hwqat.calibration.factor import Factor
from hwqat.calibration.measuring_sensitivity import measure_sensitivity
from hwqat.grids.schemes import grid_of, make_scheme
from hwqat.kernels.device import HOST
from hwqat.models.prediction import LanguageModel
from hwqat.sources.source import ModelSource
from hwqat.testing import make_model
from shortcuts import load_float, on_cpu

pytestmark = pytest.mark.arithmetic
HEADS, SIZE, WIDTH = 3, 32, 256
RANDOM = torch.Generator().manual_seed(0)
WEIGHT = 0.1 * torch.randn(HEADS * SIZE, WIDTH, generator=RANDOM)
DIRECTIONS = torch.block_diag(*torch.randn(HEADS, 3, SIZE, generator=RANDOM))
GRADS = torch.randn(500, 3 * HEADS, generator=RANDOM) @ DIRECTIONS
GRADS += 0.5 * torch.randn(GRADS.shape, generator=RANDOM)


def errors(name, grams=None):
    grid = grid_of(make_scheme(name, scale_dtype=torch.bfloat16))
    factor = Factor.of(torch.eye(WIDTH)[None], 0.0, HOST, grid.rounded_together)
    by_gptq = partial(gptq.round_rows, factor=factor, grid=grid, signed=True, solver=on_cpu().solver)
    rounded = by_gptq(WEIGHT[None]) if grams is None else round_heads(WEIGHT, grams, grid, by_gptq)
    return grid.encode(*rounded).dequantize(torch.float32) - WEIGHT


@pytest.mark.parametrize("name", ["w4a16", "w3a16-asym", "q4_k", "iq4_nl", "iq3_s", "mlx4", "nvfp4"])
def test_the_loss_falls_by_more_than_a_budget_expects(name):
    grams = head_grams(GRADS, SIZE)
    with_heads, without = ((GRADS @ errors(name, one)).square().sum() for one in (grams, None))
    assert with_heads / without < share_left(grams) < 0.5


@pytest.mark.parametrize("energies", [torch.zeros(SIZE), torch.rand(SIZE, generator=RANDOM)])
def test_rows_that_have_nothing_in_common_are_rounded_as_if_alone(energies):
    grams = energies.diag().expand(HEADS, -1, -1)
    assert errors("w4a16", grams).equal(errors("w4a16"))
    assert share_left(grams) == pytest.approx(1)


def test_smoothing_leaves_the_cost_of_an_error_as_it_was():
    weights = ErrorWeights(torch.empty(0), torch.ones(HEADS * SIZE), head_grams(GRADS, SIZE))
    factors, error = torch.linspace(0.5, 2, HEADS * SIZE), WEIGHT[:, 0]

    def cost(weights, error):
        return error.view(HEADS, 1, SIZE) @ weights.attention_heads @ error.view(HEADS, SIZE, 1)

    torch.testing.assert_close(
        cost(weights.with_outputs_divided(factors), error / factors), cost(weights, error)
    )


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("llama", {"q_proj", "k_proj", "v_proj"}),
        ("gpt2", {"c_attn"}),
        ("gpt_neox", {"query_key_value"}),
    ],
)
@torch.no_grad()
def test_the_layers_that_feed_the_heads_are_found(tmp_path, family, layers):
    source = ModelSource(make_model(tmp_path, family))
    batches, config = [{"input_ids": torch.arange(2, 22).view(2, 10)}], source.config
    blocks = BlockSequence.of(LanguageModel(load_float(tmp_path), source, on_cpu()), batches)
    found = measure_sensitivity(blocks, batches).attention_heads
    assert {key.split(".")[-2] for key in found} == layers
    size = config.hidden_size // config.num_attention_heads
    for key, grams in found.items():
        assert grams.shape == (source.structure.layout(key).features[0] // size, size, size)
