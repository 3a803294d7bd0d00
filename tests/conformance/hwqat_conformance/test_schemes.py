"""The schemes that the recipes' examples leave out, on the device against the host's reference."""

import pytest

import hwqat


@pytest.mark.parametrize(
    "settings",
    [
        {"quant.scheme": "q4_0", "quant.layers": "down_proj=w3a16,v_proj=w2a16", "quant.embedding": "int8"},
        {"quant.scheme": "nvfp4", "quant.layers": "down_proj=fp8,v_proj=mxfp4"},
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
