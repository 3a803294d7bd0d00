"""Which model a run ships, and what it says when calibration or training did harm."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hwqat
from hwqat.cli.summary import print_summary
from hwqat.pipeline import measuring
from hwqat.planning import defaults
from hwqat.testing import make_model

pytestmark = pytest.mark.no_checkpoints


def test_a_rate_that_is_far_too_high_ships_the_calibrated_model_and_says_why(run, capsys):
    harmed, untouched = run("qat", "optimizer.lr=1"), run("qat", "optimizer.lr=1e-30")
    quality = harmed.report.quality
    assert (quality.shipped, quality.result) == ("calibrated", quality.calibrated)
    assert quality.trained.kl > quality.ptq.kl > quality.result.kl
    torch.testing.assert_close(harmed.weights, untouched.weights, rtol=0, atol=1e-20)
    print_summary(harmed.report)
    assert "Lower optimizer.lr from 1," in capsys.readouterr().out
    assert "Training did harm" in (harmed.folder / "report.html").read_text()


def test_without_calibration_it_ships_plain_rounding(run):
    harmed = run("qat-lora", "objective=distill", "quant.init=rtn", "optimizer.lr=1")
    assert harmed.report.quality.result == harmed.report.quality.ptq
    assert not (harmed.folder / "adapter").exists()


@pytest.mark.parametrize(
    ("data", "far_behind", "kls", "shipped"),
    [
        (["data.train=self", "data.eval=self"], 0, [1.0], "calibrated"),
        (["data.train=self", "data.eval=self"], 99, [1.0, 0.5], "ptq"),  # which is measured last
        ([], 0, [0.5, 1.0], "ptq"),  # and here first, while it is loaded anyway
    ],
)
@pytest.mark.own_stages
def test_rounding_is_ruled_out_unmeasured_only_by_text_of_the_same_kind(
    run, monkeypatch, data, far_behind, kls, shipped
):
    monkeypatch.setattr(measuring, "FAR_BEHIND", far_behind)
    monkeypatch.setattr(measuring, "_validation_kl", Mock(side_effect=kls))
    assert run("quantize", *data).report.quality.shipped == shipped
    assert measuring._validation_kl.call_count == len(kls)


def test_a_run_that_learns_from_labels_ships_what_it_trained_and_warns(run):
    report = run("qat", "objective=labels", "optimizer.lr=1").report
    assert report.quality.shipped == "trained"
    assert report.quality.result.perplexity > report.quality.calibrated.perplexity
    assert "Training did harm" in report.warnings[0]


@pytest.mark.parametrize("scheme", ["w8a16", "q8_0", "w4a16", "w2a16"])
def test_a_step_moves_scales_by_a_like_share_at_any_width(run, trained, scheme):
    run("qat", f"quant.scheme={scheme}", "objective=labels", "train.steps=1", "optimizer.warmup_steps=0")
    layer = trained().model.layers[0].mlp.up_proj
    moved = (layer.learnt_scales() / layer.steps - 1).abs().max()
    assert 0.1 < moved / (1e-3 / layer.weight.abs().mean()) < 3


@pytest.mark.parametrize("rows", [["the cat sees a dog."] * 10, ["the cat"]])
def test_calibrating_on_next_to_nothing_is_never_worse_than_rounding(run, tmp_path, rows):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    report = run("quantize", "quant.scheme=w4a16", f"data.train={tmp_path / 'rows.jsonl'}").report
    assert report.quality.result.kl <= report.quality.ptq.kl
    assert "scarce or narrow" in report.plan.decisions["calibration"]


def test_quantize_holds_out_rows_of_its_data(run, assets):
    assert run("quantize", "data.eval=auto").report.quality.data == f"rows held out of {assets.text}"


def test_the_models_own_text_grows_with_calibration_and_not_without_bound(run):
    def plan(*settings):
        return run("qat", "data.train=self", *settings, dry_run=True).report.plan.decisions

    assert plan("train.steps=null", "quant.calibration_tokens=48000")["calibration"].startswith("1,000 more")
    assert plan("train.steps=2000000")["data"].startswith(f"self: {defaults.MOST_SELF_ROWS:,} rows")


def test_a_broken_template_under_self_is_a_message(run, assets, tmp_path):
    model = Path(shutil.copytree(assets.model, tmp_path / "model"))
    (model / "chat_template.jinja").write_text("{% for message in %}")
    with pytest.raises(hwqat.UserError, match="template"):
        run("qat", f"model={model}", "data.train=self", dry_run=True)


def test_a_learnt_end_of_turn_stops_generation_in_every_export(run, tmp_path):
    base = make_model(tmp_path / "base", eos_token_id=0)
    AutoTokenizer.from_pretrained(base, eos_token="<|start|>").save_pretrained(base)
    made = run("lora", f"model={base}")
    for name, source in ("merged", made.model), ("adapted", made.folder / "adapter"):
        hwqat.export(source, "float", tmp_path / name)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert model.generation_config.eos_token_id == model.config.eos_token_id == [1, 0]
    hwqat.export(made.model, "gguf", tmp_path / "m.gguf")
    assert gguf.GGUFReader(tmp_path / "m.gguf").fields["tokenizer.ggml.eot_token_id"].contents() == 1
