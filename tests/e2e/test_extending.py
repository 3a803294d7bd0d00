"""A grid, a runtime and a recipe from outside the built-in ones, through the whole of a run."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import hwqat
from hwqat.grids.schemes import GRIDS
from hwqat.plugin import Scheme
from hwqat.targets.registry import TARGETS
from hwqat.testing import make_model
from shortcuts import load_for_inference
from toy.toy_grid import ToyGrid

pytestmark = pytest.mark.no_checkpoints

IDS = torch.arange(2, 42).view(2, 20)
TOY = "quant.scheme=toy", "quant.calibration_tokens=1024", "data.max_eval_tokens=480", "objective=labels"


@pytest.fixture
def toy(monkeypatch):
    """The two table lines."""
    monkeypatch.setitem(GRIDS, "toy", ToyGrid(Scheme(name="toy", weight_bits=4, group_size=8, codes="table")))
    monkeypatch.setitem(TARGETS, "toy", "toy.toy_target:ToyTarget")


@pytest.mark.parametrize(
    ("recipe", "family", "changes"),
    [
        ("qat", "llama", {}),
        ("qat-lora", "llama", {}),
        ("qat", "gpt2", {}),
        ("qat", "mixtral", {"num_local_experts": 4}),
    ],
)
def test_a_toy_grid_is_calibrated_trained_saved_and_reopened(
    toy, run, trained, tmp_path, recipe, family, changes
):
    source = make_model(tmp_path / "source", family, **changes)
    finished = run(recipe, *TOY, f"model={source}", "quant.embedding=float", "optimizer.lr=1e-6")
    report, stored = finished.report, load_file(Path(finished.model, "model.toy.safetensors"))
    assert report.quality.result.kl < report.quality.ptq.kl
    assert report.quality.result.bytes == sum(tensor.nbytes for tensor in stored.values())
    assert report.plan.decisions["size"] == f"about {report.quality.result.bytes / 1e6:.1f} MB"
    assert {layer.bytes / layer.parameters for layer in report.layers if layer.name.endswith("q_proj")} <= {
        5.5 / 8
    }
    torch.testing.assert_close(load_for_inference(finished.model).module(IDS).logits, trained()(IDS).logits)

    hwqat.export(finished.model, "float", tmp_path / "float")
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "float")(IDS).logits, trained()(IDS).logits
    )


def test_a_toy_grids_scales_are_learnt_and_its_tables_stay_packed(toy, run):
    still, moved = (run("qat", *TOY, f"optimizer.lr={rate}") for rate in (0, 1e-2))
    before, after = (load_file(Path(one.model, "model.toy.safetensors")) for one in (still, moved))
    for part in "multiples", "block_scales":
        key = f"model.layers.0.mlp.up_proj.weight:{part}"
        assert not torch.equal(before[key], after[key])
    assert "model.embed_tokens.weight:codes" in after
    found = run("eval", f"model={moved.model}").report.quality.result
    assert (
        found.bytes < 0.25 * moved.report.quality.float.bytes + 320 * 64
    )  # a table holds a byte for each code
    assert run("generate", f"model={moved.model}").report.speed.tokens == 4


def test_what_a_toy_grid_cannot_do_is_refused_in_the_plan(toy, run, tmp_path):
    with pytest.raises(hwqat.UserError, match="No format holds toy and w8a16"):
        run("qat", "quant.scheme=toy", "quant.layers=v_proj=w8a16", dry_run=True)
    with pytest.raises(hwqat.UserError, match="toy's group of 32 does not divide the input width 72"):
        run(
            "qat",
            "quant.scheme=toy",
            f"model={make_model(tmp_path / 'odd', intermediate_size=72)}",
            dry_run=True,
        )


def test_the_manuals_recipe_runs_from_a_package_of_its_own(run, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
    (source,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "RECIPE = " in code]
    (tmp_path / "my_recipe.py").write_text(source)
    (info := tmp_path / "my_recipe-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-recipe\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hwqat.recipes]\nfocal = my_recipe:RECIPE\n")
    monkeypatch.syspath_prepend(tmp_path)
    finished = run("focal", "train.steps=12", "quant.calibration_tokens=256")
    assert finished.losses[-1] < finished.losses[0]
    assert json.loads(Path(finished.model, "config.json").read_text())["hwqat"]["scheme"] == "w4a16"
