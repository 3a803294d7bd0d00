"""Every training recipe on two ranks, against the same steps on one device."""

import json

import pytest

import hwqat
from hwqat.backend import discovery
from hwqat.config.loading import load_config
from hwqat.config.schema import TrainingConfig
from hwqat.recipe import find_recipe, recipe_names
from hwqat_conformance.processes import complete, overrides
from hwqat_conformance.updates import assert_same_update, example_of

TRAINING = [name for name in recipe_names() if issubclass(find_recipe(name).config, TrainingConfig)]


def steps(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", TRAINING)
def test_two_ranks(backend, name, assets, tmp_path):
    on_host = backend.device.index is None
    if discovery.simulated() == backend.name:
        pytest.skip("a simulated device has no collectives")
    if backend.dist_backend(False) is None:
        pytest.skip("the backend names no process-group backend")
    if not on_host and len(backend.probe.devices) < 2:
        pytest.skip("there is only one device")
    config = example_of(name, assets) | {"train.batch_size": 1}
    quant = load_config(find_recipe(name).config, config).quant
    if getattr(quant, "scheme", None) and quant.init != "rtn" and not getattr(quant, "start_step", 0):
        config |= {"quant.calibration_tokens": quant.calibration_tokens or 256}
    report = hwqat.run(name, backend.name, config | {"train.grad_accum": 2, "output_dir": tmp_path / "one"})
    settings = overrides(config | {"output_dir": tmp_path / "two"})
    complete(["run", name, f"--device={backend.name}", *settings], ranks=2, fork=on_host)
    quantized = "scheme" in report.plan.decisions
    for one, two in zip(steps(tmp_path / "one"), steps(tmp_path / "two"), strict=True):
        # Under QAT a difference in an update's last bit flips codes, so only the first step is held close.
        tolerance = 0.15 if quantized and one["step"] > 1 else 1e-3
        for key in "loss", "grad_norm", "tokens":
            assert two[key] == pytest.approx(one[key], rel=tolerance), f"{key} at step {one['step']}"
    result = json.loads((tmp_path / "two/report.json").read_text())["quality"]["result"]
    assert result["perplexity"] == pytest.approx(
        report.quality.result.perplexity, rel=0.15 if quantized else 1e-3
    )
    hwqat.run(
        name,
        backend.name,
        config | {"train.grad_accum": 2, "optimizer.lr": 0, "output_dir": tmp_path / "still"},
    )
    assert_same_update(tmp_path / "two", tmp_path / "one", tmp_path / "still")
