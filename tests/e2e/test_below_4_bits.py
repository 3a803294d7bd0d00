"""The defaults below 4 bits: training units, on the model's own answers too, and counting loops."""

import sys

import pytest
import torch
from transformers import Qwen3MoeConfig

import hwqat
from hwqat.evaluation import endings
from hwqat.inference.answers import Answer, answer_length, sample_answers
from hwqat.output.report import Endings
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import read_weights
from hwqat.testing import make_model
from shortcuts import load_for_inference

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}
FEW = {"dtype": "fp32", "data.max_seq_len": 48, "data.max_eval_tokens": 96, "quant.calibration_tokens": 384}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("wide"), **WIDE)


def qat(model, folder, *overrides, **options):
    config = FEW | {"model": model, "output_dir": folder, "quant.scheme": "iq2_xs", "report_samples": 0}
    return hwqat.run("qat", "cpu", config, overrides=overrides, **options)


def saved(folder):
    return read_weights(ModelSource(str(folder)))


@pytest.mark.own_stages
def test_the_default_run_trains_units_on_its_own_answers_and_goes_further_when_resumed(
    wide, tmp_path, ships_trained, trained
):
    report = qat(wide, tmp_path, "report_samples=1")
    assert report.plan.decisions["training"].startswith("4 steps of 2 rows")  # for calibration's 8 rows
    (calibrated,), (answers,) = (
        list(tmp_path.glob(f".stages/{name}-*")) for name in ("calibrated", "answers")
    )
    assert len((answers / "self.jsonl").read_text().splitlines()) == 4
    before, after = saved(calibrated), saved(tmp_path / "model")
    for name in after.assignment.of_role("linear"):
        old, new = before.load(f"{name}.weight"), after.load(f"{name}.weight")
        factors = new.scales / old.scales
        assert torch.equal(old.codes, new.codes)
        assert torch.allclose(factors, factors[:, :1])  # each row is one block
        assert 0 < (factors - 1).abs().max() < 0.05
    head = f"{after.spec.structure.head}.weight"
    assert before.load(head).equals(after.load(head))
    assert torch.equal(trained().lm_head.weight, after.floats(head, torch.float32))
    assert not torch.equal(before.load("model.norm.weight"), after.load("model.norm.weight"))
    assert report.quality.result.kl < report.quality.calibrated.kl < report.quality.ptq.kl
    assert report.endings.float.answers == report.endings.result.answers == 32
    assert "Of 32 sampled answers" in (tmp_path / "report.html").read_text()

    further = qat(wide, tmp_path, "train.steps=12", resume=True)
    assert further.speed.steps == 12
    assert further.quality.result.kl < report.quality.result.kl


def test_a_stopped_run_resumes_bit_for_bit(assets, tmp_path, ships_trained):
    settings = "quant.scheme=w2a16", "quant.learn=units", "data.self_rows=8", "optimizer.schedule=constant"
    qat(assets.model, tmp_path / "whole", *settings, "train.steps=4")
    qat(assets.model, tmp_path / "parts", *settings, "train.steps=2")
    qat(assets.model, tmp_path / "parts", *settings, "train.steps=4", resume=True)
    whole, parts = ((tmp_path / one / "model/model.safetensors").read_bytes() for one in ("whole", "parts"))
    assert whole == parts


@pytest.mark.parametrize(
    ("settings", "lr", "has_answers"),
    [
        ("train.steps=99", "0.0007", True),
        ("quant.scheme=mlx3", "0.0007", True),
        ("quant.scheme=q4_k_m quant.bits=3.2", "0.0007", True),
        ("quant.scheme=q4_k", "0.0003", False),
        ("quant.scheme=w2a16 train.steps=99", "0.00025", False),
        ("objective=labels", "2e-05", False),
    ],
)
def test_the_defaults_go_by_the_width_that_the_model_really_gets(wide, tmp_path, settings, lr, has_answers):
    decisions = qat(wide, tmp_path, *settings.split(), dry_run=True).plan.decisions
    assert f"lr {lr} " in decisions["optimizer"]
    assert ("answers" in decisions) == has_answers


def test_a_norm_moves_by_a_share_of_its_own_size(assets, tmp_path, ships_trained):
    source = ModelSource(assets.model)
    model, sizes = source.load_with_transformers(), torch.logspace(-3, 0, source.config.hidden_size)
    model.model.norm.weight.data = sizes.clone()
    model.save_pretrained(tmp_path / "uneven")
    source.tokenizer.save_pretrained(tmp_path / "uneven")
    qat(
        str(tmp_path / "uneven"), tmp_path / "run", "quant.scheme=w2a16", "quant.learn=units", "train.steps=1"
    )
    moved = saved(tmp_path / "run/model").load("model.norm.weight") / sizes - 1
    assert moved.abs().tolist() == pytest.approx([4 * 7e-4] * len(sizes), rel=0.2)  # less, by Adam's eps


def test_a_budget_below_what_k_quants_reach_is_met_with_codebooks(wide, tmp_path):
    config = FEW | {"model": wide, "output_dir": tmp_path, "quant.scheme": "q4_k_m", "quant.bits": 2.3}
    report = hwqat.run("quantize", "cpu", config | {"report_samples": 0})
    assert any(layer.scheme.startswith("iq2") for layer in report.layers)
    assert report.quality.result.bytes * 8 <= 2.3 * ModelSource(wide).structure.parameters
    assert report.quality.calibrated.kl < 0.9 * report.quality.ptq.kl
    assert hwqat.run("generate", "cpu", {"model": str(tmp_path), "max_new_tokens": 3}).speed.tokens == 3


def test_answers_end_at_their_own_first_stop_though_their_prompts_hold_one(assets):
    source, model = ModelSource(assets.model), load_for_inference(assets.model)
    stops = [source.tokenizer.eos_token_id, *range(100, 120)]
    model.module.generation_config.eos_token_id = stops
    questions = ["the", source.tokenizer.decode([110, 111] * 4), "a b c d e f"] * 3
    answers = sample_answers(model, source, questions, 60, seed=0)
    assert {one.has_stopped for one in answers} == {True, False}
    for one, question in zip(answers, questions, strict=True):
        assert question in source.tokenizer.decode(one.prompt)
        assert [token in stops for token in one.tokens] == [False] * (len(one.tokens) - 1) + [one.has_stopped]
        assert one.has_stopped or len(one.prompt + one.tokens) == 60


def test_an_answer_that_repeats_itself_counts_as_a_loop_even_if_it_stops(monkeypatch, assets):
    phrase, other = list(range(10)), list(range(10, 99))
    found = [(phrase * 4, True), (phrase * 9, False), (phrase * 3 + other, True), (other, False)]
    monkeypatch.setattr(endings, "sample_answers", lambda *_: [Answer([], *one) for one in found])
    assert endings.count_endings(None, ModelSource(assets.model), 4, 0) == Endings(
        answers=4, looping=2, unfinished=1
    )


def test_a_model_that_reasons_gets_room_for_that(tmp_path):
    source = ModelSource(make_model(tmp_path, max_position_embeddings=4096))
    assert answer_length(source) == 256
    source.tokenizer.chat_template += "{% if enable_thinking %}<think>{% endif %}"
    assert answer_length(source) == 2048


def test_conv1d_layers_take_a_codebook_only_along_their_inputs(tmp_path):
    model = make_model(tmp_path / "source", "gpt2", **WIDE)
    with pytest.raises(hwqat.UserError, match=r"iq2_xs only with target=llama\.cpp"):
        qat(model, tmp_path / "run", dry_run=True)
    with pytest.raises(hwqat.UserError, match="cannot be met"):
        qat(model, tmp_path / "run", "quant.scheme=q4_k", "quant.bits=2.7", dry_run=True)
    budget = "quant.scheme=q4_k", "quant.bits=5", "target=llama.cpp"
    assert "iq2_xs" in qat(model, tmp_path / "run", *budget, dry_run=True).plan.decisions["scheme"]


def test_without_the_gguf_package_a_budget_does_without_the_codebooks(wide, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    plan = qat(wide, tmp_path, "quant.scheme=q4_k", "quant.bits=3.5", dry_run=True).plan
    assert "q2_k" in plan.decisions["scheme"]
    assert "iq2" not in plan.decisions["scheme"]


def test_a_large_mixture_is_planned_at_2_3_bits(tmp_path):
    """Qwen3-30B-A3B's shape, from its config alone."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48, "head_dim": 128}
    Qwen3MoeConfig(**sizes, norm_topk_prob=True, dtype="bfloat16").save_pretrained(tmp_path / "source")
    config = {
        "model": str(tmp_path / "source"),
        "target": "llama.cpp",
        "quant.bits": 2.3,
        "max_memory": "1TB",
    }
    plan = hwqat.run("quantize", "cpu", config | {"output_dir": tmp_path / "run"}, dry_run=True).plan
    assert "30,532.1M parameters" in plan.decisions["model"]
    assert plan.decisions["size"] == "at most 8,777.99 MB"
