"""What only matters for models that do not fit: the estimate, saving in parts, and a simulated 7B step."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from hwqat.backend.facade import Backend
from hwqat.backend.hook_results import MemoryStats
from hwqat.targets import safetensors_files
from hwqat.testing import make_model


@pytest.fixture
def plan_7b(run, tmp_path, monkeypatch):
    """The plan for a folder with nothing but Llama-2-7B's config."""
    folder = tmp_path / "7b"
    LlamaConfig(dtype="float16").save_pretrained(folder)

    def plan(gigabytes, *overrides):
        monkeypatch.setattr(Backend, "memory_stats", lambda self: MemoryStats(total=int(gigabytes * 1e9)))
        plan = run("full", f"model={folder}", *overrides, dry_run=True).report.plan
        advice = next((note for note in plan.notes if "may not fit" in note), None)
        return float(re.match(r"about ([\d.]+)", plan.decisions["memory"])[1]), advice

    return plan


def test_the_estimate_is_16_bytes_a_parameter_shared_among_the_ranks(plan_7b, monkeypatch):
    assert plan_7b(200) == (pytest.approx(16 * 6.74, rel=0.05), None)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert 2 * 6.74 < plan_7b(200)[0] < 2 * 6.74 + 7  # and what is gathered


def test_the_suggested_savers_make_the_run_fit(plan_7b):
    _, advice = plan_7b(48)
    needed, more_advice = plan_7b(48, *re.findall(r"\S+=\S+", advice))
    assert f"about {needed} GB" in advice
    assert needed <= 48
    assert more_advice is None


@pytest.mark.parametrize(("recipe", "family"), [("qat", "llama"), ("full", "mixtral")])
def test_a_model_saved_in_parts_loads_as_the_whole(run, tmp_path, monkeypatch, recipe, family):
    model = f"model={make_model(tmp_path / family, family)}"
    whole = run(recipe, model, "train.steps=1")
    monkeypatch.setattr(safetensors_files, "FILE_BYTES", 1000)
    parts = run(recipe, model, "train.steps=1")
    index = json.loads((parts.folder / "model/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == whole.weights.keys()
    assert len(set(index["weight_map"].values())) > 2
    states = [AutoModelForCausalLM.from_pretrained(one.model).state_dict() for one in (whole, parts)]
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:The module hierarchy tracking")
def test_blocks_of_llama_2_7b_are_sharded_and_stepped_on_8_simulated_ranks():
    simulate = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/simulated_7b.py"))["simulate"]
    found = simulate(blocks=3)  # the script itself takes all 32
    assert found["parameters held"] == found["parameters stepped"] == found["parameters"] / 8
    # The estimate adds the loss's peak to a block's, which do not coincide. With few blocks that shows.
    assert found["peak bytes"] < found["estimated bytes"] < 1.4 * found["peak bytes"]
