"""The schemes that the recipes' examples leave out, on the device against the host's reference."""

import pytest
import torch

import hwqat
from hwqat.calibration.gptq import round_rows
from hwqat.calibration.statistics import LayerStatistics
from hwqat.grids.schemes import grid_of, make_scheme
from hwqat.kernels.device import DeviceContext
from hwqat.plan_log import PlanLog


@pytest.mark.parametrize(
    "settings",
    [
        {"quant.scheme": "q4_0", "quant.layers": "down_proj=w3a16,v_proj=w2a16", "quant.embedding": "int8"},
        {"quant.scheme": "nvfp4", "quant.layers": "down_proj=fp8,v_proj=mxfp4"},
        {
            "quant.scheme": "nvfp4-w4a4",
            "quant.layers": "down_proj=fp8-block,v_proj=mxfp4-w4a4",
            "quant.kv_cache": "fp8",
        },
        {"quant.scheme": "w4a16", "quant.layers": "down_proj=w8a16", "quant.symmetric": False},
    ],
    ids=lambda settings: settings["quant.scheme"],
)
def test_recipe_mixes_schemes(backend, assets, tmp_path, settings):
    config = assets.training(assets.text) | settings | {"quant.init": "rtn", "objective": "labels"}
    config |= {"train.steps": 1, "train.save_every": 0, "optimizer.name": "sgd", "optimizer.lr": 0.1}
    found = hwqat.run("qat", backend.name, config | {"output_dir": str(tmp_path / "device")}).quality
    on_host = config | {"quant.kernels": "reference", "output_dir": str(tmp_path / "host")}
    expected = hwqat.run("qat", "cpu", on_host).quality
    assert found.ptq.kl == pytest.approx(expected.ptq.kl, rel=0.02)
    # A group's lowest weight lies exactly between two codes, so its last bit decides. At 2 bits that shows.
    tolerance = 0.05 if "w2a16" in settings["quant.layers"] else 0.01
    assert found.result.perplexity == pytest.approx(expected.result.perplexity, rel=tolerance)
    assert found.result.perplexity < found.ptq.perplexity


@pytest.mark.parametrize("name", ["iq2_xxs", "iq1_s"])
def test_a_layer_is_calibrated_on_a_codebook(backend, name):
    pytest.importorskip("gguf")
    grid, context = grid_of(make_scheme(name)), DeviceContext.open(backend, PlanLog(), "fp32")
    weight, mixing, x = torch.randn(864, 256, generator=torch.Generator().manual_seed(0)).split([8, 256, 600])
    x, given = x @ mixing, weight.to(backend.device)
    (sums := LayerStatistics(given[None], context)).add(x.to(backend.device))
    values, params = round_rows(*sums.solve(grid.rounded_together), grid, True, context.solver)
    assert torch.equal(grid.encode(values, params).dequantize(torch.float32).cpu(), values.cpu())
    plain = grid.encode(given).dequantize(torch.float32).cpu()
    assert (plain == grid.encode(weight).dequantize(torch.float32)).float().mean() > 0.95
    assert (x @ (values.cpu() - weight).T).norm() < 0.85 * (x @ (plain - weight).T).norm()
