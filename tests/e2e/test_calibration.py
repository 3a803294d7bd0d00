"""`quant.init=calibrated`, through the recipes."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import hwqat
from hwqat.calibration import block, block_sequence
from hwqat.calibration.head_smoothing import HeadSmoothing
from hwqat.calibration.passes import Passes
from hwqat.cli.summary import print_summary
from hwqat.pipeline import quantizing
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import read_weights
from hwqat.testing import make_model
from hwqat.train.trainer import Trainer

pytestmark = [pytest.mark.arithmetic, pytest.mark.no_checkpoints]

FAMILIES = {"llama": {}, "gemma2": {"head_dim": 16}, "opt": {"ffn_dim": 128}, "gpt2": {}, "falcon": {}}


@pytest.fixture
def quantize(run, assets):
    settings = f"data.train={assets.text}", "data.max_eval_tokens=480", "quant.calibration_tokens=2048"
    return lambda *overrides: run("quantize", *settings, *overrides)


@pytest.mark.parametrize("family", FAMILIES)
def test_calibration_halves_the_kl_of_any_family(quantize, tmp_path, family):
    model = make_model(tmp_path / "source", family, **FAMILIES[family])
    quality = quantize(f"model={model}", "quant.scheme=w4a16").report.quality
    assert quality.result.kl < 0.5 * quality.ptq.kl


@pytest.mark.parametrize(("family", "folds"), [("llama", 3), ("gemma2", 3), ("opt", 4), ("gpt2", 2)])
def test_smoothing_finds_its_places_and_leaves_the_function_alone(
    quantize, tmp_path, monkeypatch, family, folds
):
    applied, fold = [], block.fold
    monkeypatch.setattr(block, "fold", lambda *given: applied.append(fold(*given)) or applied[-1])
    monkeypatch.setattr(
        block, "smoothing_factors", lambda x, *_: torch.linspace(0.5, 2, x.stored[0].shape[1])
    )
    model = make_model(tmp_path / "source", family, **FAMILIES[family])
    quality = quantize(f"model={model}", "quant.scheme=w8a16", "quant.calibration_tokens=256").report.quality
    assert sum(folded is not None for folded in applied) == 2 * folds
    assert quality.result.kl < 1e-3


def test_smoothing_tames_an_outlier_channel(quantize, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "spiky"))
    for layers in model.model.layers:
        layers.post_attention_layernorm.weight.data[3] *= 200
        for layer in layers.mlp.gate_proj, layers.mlp.up_proj:
            layer.weight.data[:, 3] /= 200
    model.save_pretrained(tmp_path / "spiky")
    quality = quantize(f"model={tmp_path / 'spiky'}", "quant.scheme=w8a8").report.quality
    assert quality.result.kl < 0.05 * quality.ptq.kl


@pytest.mark.own_stages
@pytest.mark.parametrize("recipe", ["qat", "qat-lora"])
def test_training_goes_on_from_the_calibrated_codes_and_scales(run, assets, recipe):
    data = f"data.train={assets.text}", f"data.eval={assets.text}", "quant.scheme=w4a8"
    still, calibrated = run(recipe, *data, "optimizer.lr=0"), run("quantize", *data)
    torch.testing.assert_close(still.weights, calibrated.weights, rtol=0, atol=0)
    assert (still.weights["model.layers.0.mlp.up_proj.weight_scale"] < 0).any()


def test_a_longer_qat_beats_its_own_calibration(run):
    data = "data.train=self", "data.eval=self", "data.max_seq_len=32", "data.max_eval_tokens=2048"
    settings = (
        *data,
        "optimizer.lr=null",
        "train.steps=60",
        "train.batch_size=8",
        "quant.calibration_tokens=1024",
    )
    quality = run("qat", *settings).report.quality
    assert quality.result.kl < 0.95 * quality.calibrated.kl < 0.95 * quality.ptq.kl


@pytest.mark.parametrize("scheme", ["w4a8", "q4_0", "w6a16", "mxfp4"])
@pytest.mark.harmless_patches
@pytest.mark.own_stages
def test_the_default_run_trains_fresh_rows_over_fixed_codes_and_earns_no_warning(
    assets, tmp_path, monkeypatch, capsys, scheme
):
    read, step, batches = {"trained": set()}, Trainer.step, quantizing.calibration_batches
    monkeypatch.setattr(
        quantizing,
        "calibration_batches",
        lambda rows, *rest: read.update(calibrated={row.content for row in rows}) or batches(rows, *rest),
    )
    monkeypatch.setattr(
        Trainer,
        "step",
        lambda self, n: read["trained"].update(row.content for row in self.order.rows(n)) or step(self, n),
    )
    sizes = {"quant.calibration_tokens": 512, "data.max_seq_len": 32, "report_samples": 0}
    report = hwqat.run(
        "qat", "cpu", sizes | {"model": assets.model, "quant.scheme": scheme, "output_dir": tmp_path}
    )
    assert (len(read["trained"]), len(read["calibrated"]), read["trained"] & read["calibrated"]) == (
        16,
        16,
        set(),
    )
    assert (report.speed.steps, report.quality.shipped, report.warnings) == (8, "trained", None)
    folders = tmp_path / "model", *tmp_path.glob(".stages/calibrated-*")
    trained, calibrated = (
        read_weights(ModelSource(str(one))).load("model.layers.0.mlp.up_proj.weight") for one in folders
    )
    assert torch.equal(trained.codes, calibrated.codes)
    assert torch.equal(trained.scales, calibrated.scales) == (scheme == "mxfp4")
    print_summary(report)
    assert capsys.readouterr().out.count("It pays more with fewer bits") == 1


@pytest.mark.usefixtures("ships_trained")
def test_positive_scales_stay_positive_through_training(run):
    finished = run("qat", "quant.positive_scales=true", "optimizer.lr=0.1")
    assert finished.report.quality.shipped == "trained"
    assert all((value > 0).all() for key, value in finished.weights.items() if key.endswith("weight_scale"))


def test_a_calibrated_lora_run_saves_no_adapter_and_the_plan_says_so(run):
    calibrated, rounded = run("qat-lora"), run("qat-lora", "quant.init=rtn")
    assert not (calibrated.folder / "adapter").exists()
    assert any("only the merged model" in note for note in calibrated.report.plan.notes)
    assert (rounded.folder / "adapter").exists()


@pytest.mark.default_tokens
def test_calibration_takes_4096_tokens_and_more_for_a_budget_or_below_4_bits(run):
    for settings, tokens in ([], "4,096"), (["quant.bits=12"], "16,384"), (["quant.scheme=w3a16"], "16,384"):
        assert f"up to {tokens} tokens" in run("qat", *settings, dry_run=True).report.plan.decisions["init"]


def test_a_delayed_start_means_plain_rounding(run):
    assert run("qat", "quant.start_step=1", dry_run=True).report.plan.decisions["init"] == "round to nearest"
    with pytest.raises(hwqat.UserError, match=r"quant\.start_step"):
        run("qat", "quant.start_step=1", "quant.init=calibrated", dry_run=True)


def test_a_model_whose_blocks_are_no_chain_still_gets_searched_scales(quantize, monkeypatch):
    monkeypatch.setattr(
        block_sequence, "hidden_of", lambda output: output[:, :1]
    )  # as if a block pooled its tokens
    report = quantize("quant.scheme=w3a16").report
    assert any("only searches the scales" in note for note in report.plan.notes)
    assert report.quality.result.kl < report.quality.ptq.kl


@pytest.mark.parametrize("tied", [True, False])
def test_calibrated_tables_beat_rounded_ones(quantize, tmp_path, tied):
    model = make_model(tmp_path / "source", tie_word_embeddings=tied)
    quality = quantize(f"model={model}", "quant.scheme=w8a16", "quant.embedding=int4").report.quality
    assert quality.result.kl < 0.6 * quality.ptq.kl


def test_smoothing_is_checked_in_true_fp32_and_the_programs_precision_comes_back(
    quantize, monkeypatch, request
):
    switch, seen, fold = torch.backends.cuda.matmul, set(), block.fold
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "tf32"
    monkeypatch.setattr(block, "smoothing_factors", lambda x, *_: torch.ones(x.stored[0].shape[1]))
    monkeypatch.setattr(block, "fold", lambda *given: seen.add(switch.fp32_precision) or fold(*given))
    quantize("quant.calibration_tokens=256")
    assert (seen, switch.fp32_precision) == ({"ieee"}, "tf32")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_huge_inputs_that_only_shift_the_logits_do_not_drown_the_heads_others(run, tmp_path, family):
    """llama.cpp rounds the head's input to int8, in blocks of 256 under this scheme."""
    source = ModelSource(make_model(tmp_path / "source", family, hidden_size=256, num_hidden_layers=1))
    model = source.load_with_transformers()
    norm = model.transformer.ln_f if family == "gpt2" else model.model.norm
    with torch.no_grad():
        norm.weight[[3, 200]] = 300.0
        model.lm_head.weight[:, [3, 200]] *= 0.001
        model.lm_head.weight[:, [3, 200]] += 0.02
    model.save_pretrained(tmp_path / "source")
    settings = f"model={tmp_path / 'source'}", "target=llama.cpp", "quant.scheme=q6_k"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HeadSmoothing, "of", lambda *_: None)
        drowned = run(
            "quantize", *settings, "seed=1", "quant.calibration_tokens=300"
        ).report.quality.calibrated.kl
    assert run("quantize", *settings).report.quality.calibrated.kl < 0.1 * drowned


@pytest.mark.parametrize(("family", "gains"), [("llama", True), ("biogpt", True), ("gemma2", False)])
def test_layers_that_add_to_the_stream_take_back_its_error(run, tmp_path, monkeypatch, family, gains):
    """BioGPT's block holds its MLP's layers itself. Gemma 2 has a norm between them and the stream."""
    settings = (
        f"model={make_model(tmp_path / 'source', family)}",
        "quant.scheme=w8a16",
        "quant.layers=layers.0.self_attn=w2a16",
    )
    settings += "quant.calibration_tokens=2048", "data.max_eval_tokens=2000"
    fitted = run("quantize", *settings).report.quality.calibrated.kl
    monkeypatch.setattr(Passes, "stream_writers", lambda *_: [])
    plain = run("quantize", *settings).report.quality.calibrated.kl
    assert (fitted / plain < 0.98) if gains else fitted == plain, fitted / plain
