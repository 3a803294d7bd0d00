"""What earlier releases wrote, as `tests/frozen/freeze.py` left it, is still read."""

import json
import shutil
from pathlib import Path

import pytest

import hwqat
from hwqat.config.loading import load_config
from hwqat.recipe import find_recipe

pytestmark = pytest.mark.arithmetic

FOLDERS = sorted(Path(__file__).parents[1].glob("frozen/v*"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name, autouse=True)
def _inside_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "frozen"))
    monkeypatch.setenv("CXX", "none")  # so that torchao's step is not compiled


def losses():
    return [json.loads(line)["loss"] for line in Path("full/metrics.jsonl").read_text().splitlines()]


def test_a_checkpoint_resumes_to_the_losses_that_were_logged():
    logged = losses()
    report = hwqat.run("full", "cpu", "full/config.yaml", resume=True)
    assert report.plan.decisions["resume"] == "after step 2"
    assert losses() == pytest.approx(logged, rel=1e-3)


def test_a_saved_model_has_the_perplexity_that_was_reported():
    reported = json.loads(Path("qat/report.json").read_text())["quality"]["result"]["perplexity"]
    data = {"eval": "text.txt", "max_seq_len": 16, "max_eval_tokens": 32}
    found = hwqat.run("eval", "cpu", {"model": "qat", "dtype": "fp32", "data": data})
    assert found.quality.result.perplexity == pytest.approx(reported, rel=5e-3)


def test_a_config_loads():
    config = load_config(find_recipe("qat").config, "qat/config.yaml")
    assert (config.quant.scheme, config.quant.init, config.optimizer.lr) == ("w4a8", "rtn", 2e-5)
