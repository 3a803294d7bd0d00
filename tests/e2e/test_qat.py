"""The QAT recipes, from a float model to one that transformers loads."""

import json
import math
import subprocess
import sys

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from transformers import AutoModelForCausalLM

import hwqat
from hwqat.layers.weight_quantizer import set_quantization
from hwqat.sources.source import ModelSource
from hwqat.testing import make_model
from shortcuts import load_float

pytestmark = pytest.mark.no_checkpoints

IDS = torch.arange(2, 42).view(2, 20)
LEARNING = "objective=labels", "optimizer.lr=1e-2"  # so that the run ships what it trained


@pytest.fixture
def on_chats(run, assets):
    """Run with the same data whatever the recipe, so that both share the stages before training."""
    return lambda recipe, *overrides: run(recipe, f"data.train={assets.chat}", *overrides)


def weights_of_a_pass(model):
    """What each quantized layer multiplies by, read off its output for the identity."""
    found = {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            base = getattr(layer, "base_layer", layer)
            eye = torch.eye(base.weight.shape[1])
            with torch.no_grad():
                found[name] = layer(eye).T.float()
    return found


@pytest.mark.parametrize("recipe", ["qat", "qat-lora"])
@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.float32, "fp32"), (torch.bfloat16, "bf16"), (torch.float16, "fp32")]
)
def test_the_saved_codes_and_scales_are_those_that_training_last_used(
    on_chats, trained, tmp_path, recipe, stored, dtype
):
    model = make_model(tmp_path / "source", dtype=stored)
    saved = on_chats(recipe, f"model={model}", f"dtype={dtype}", "quant.scheme=w4a16", *LEARNING).weights
    used = weights_of_a_pass(trained())
    assert len(used) == 14
    for name, weight in used.items():
        codes, scales = (
            unpack_from_int32(saved[f"{name}.weight_packed"], 4, weight.shape),
            saved[f"{name}.weight_scale"],
        )
        assert scales.dtype == stored
        shipped = codes * scales.float().repeat_interleave(32, dim=1)
        assert torch.equal(weight, shipped.bfloat16().float() if dtype == "bf16" else shipped)


@pytest.mark.parametrize("recipe", ["qat", "qat-lora"])
@pytest.mark.parametrize(("scheme", "most_kl"), [("w4a16", 1e-6), ("w4a8", 1e-3), ("w8a8", 1e-3)])
def test_transformers_computes_what_was_trained(on_chats, trained, recipe, scheme, most_kl):
    shipped = AutoModelForCausalLM.from_pretrained(
        on_chats(recipe, f"quant.scheme={scheme}", *LEARNING).model
    )
    ours, theirs = (model(IDS).logits.log_softmax(-1) for model in (trained(), shipped))
    assert (ours.exp() * (ours - theirs)).sum(-1).mean() < most_kl
    set_quantization(trained(), False)
    assert not torch.allclose(trained()(IDS).logits.log_softmax(-1), theirs, atol=1e-2)


def test_the_model_loads_where_hwqat_cannot_be_imported(run):
    finished = run("qat", "quant.scheme=w4a16")
    script = (
        "import sys; sys.modules['hwqat'] = None; import transformers as t; folder = sys.argv[1];"
        "ids = t.AutoTokenizer.from_pretrained(folder)('the cat sees', return_tensors='pt').input_ids;"
        "print(t.AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, -1].tolist())"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, finished.model], capture_output=True, check=True
    ).stdout
    source = ModelSource(finished.model)
    ids = source.tokenizer("the cat sees", return_tensors="pt").input_ids
    torch.testing.assert_close(
        torch.tensor(json.loads(printed)), load_float(finished.model)(ids).logits[0, -1]
    )


def test_with_no_data_distilling_its_own_text_beats_rounding(run):
    finished = run(
        "qat",
        "data.train=self",
        "objective=auto",
        "train.steps=40",
        "train.batch_size=8",
        "optimizer.lr=3e-4",
        "data.max_eval_tokens=960",
        "quant.init=rtn",
    )
    quality = json.loads((finished.folder / "report.json").read_text())["quality"]
    assert quality["recovered"] == pytest.approx(1 - quality["result"]["kl"] / quality["ptq"]["kl"])
    assert quality["recovered"] > 0.05
    assert "the float model wrote" in quality["data"]


def test_under_labels_no_recovery_is_claimed(run):
    assert (
        "recovered"
        not in json.loads((run("qat", "objective=labels").folder / "report.json").read_text())["quality"]
    )


def test_with_nothing_lost_to_rounding_recovery_is_undefined(run, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "flat"))
    for name, parameter in model.named_parameters():
        if "_proj" in name:
            parameter.data.zero_()
    model.save_pretrained(tmp_path / "flat")
    assert run("qat", f"model={tmp_path / 'flat'}").report.quality.recovered == "undefined"


@pytest.mark.parametrize(("recipe", "plain"), [("qat", "full"), ("qat-lora", "lora")])
def test_steps_before_the_start_step_are_plain_fine_tuning(run, assets, recipe, plain):
    common = f"data.train={assets.chat}", "train.steps=4"
    losses = run(plain, *common).losses
    for scheme in "w4a8", "w4a16", "w8a8":
        delayed = run(recipe, *common, "objective=labels", f"quant.scheme={scheme}", "quant.start_step=3")
        assert delayed.losses[:3] == losses[:3], scheme
        assert delayed.losses[3] != losses[3], scheme


def test_each_group_size_is_the_one_trained_and_saved(run):
    found = {}
    for size in 32, 64:
        settings = f"quant.group_size={size}", "quant.scheme=w4a8", "quant.init=rtn"
        still, rounded = (
            run("qat", *settings, "optimizer.lr=0"),
            run("quantize", *settings, "data.train=null"),
        )
        torch.testing.assert_close(still.weights, rounded.weights, rtol=0, atol=0)
        assert still.weights["model.layers.0.mlp.up_proj.weight_scale"].shape == (128, 64 // size)
        found[size] = still.losses[0]
    assert found[32] != found[64]


@pytest.mark.usefixtures("ships_trained")
def test_native_and_reference_kernels_train_the_same_model(run, monkeypatch):
    monkeypatch.delattr("hwqat_cpu.plugin.hwqat_model_kernels")  # which sum in another order
    monkeypatch.setattr("hwqat_cpu.dispatch.amd_matmul", lambda: None)  # as does this
    settings = "quant.scheme=w4a16", "quant.init=rtn"
    native, plain = run("qat", *settings), run("qat", *settings, "quant.kernels=reference")
    assert native.report.plan.decisions["kernels"].startswith("native")
    assert plain.report.plan.decisions["kernels"] == "reference"
    torch.testing.assert_close(native.weights, plain.weights, rtol=0, atol=0)


def test_the_report_gives_each_layers_scheme_and_real_size(run):
    finished = run("qat", "quant.skip=layers.0.mlp")
    layers = {layer.name: layer for layer in finished.report.layers}
    assert layers["model.layers.0.mlp.up_proj"].scheme == "float32"
    packed = layers["model.layers.1.mlp.up_proj"]
    assert (packed.scheme, packed.bytes) == ("w4a8", 128 * 64 // 2 + 128 * 2 * 4 + 16)
    assert finished.report.quality.result.bytes == sum(tensor.nbytes for tensor in finished.weights.values())


@pytest.mark.parametrize("tied", [True, False])
def test_the_tie_flag_matches_the_tensors(run, tmp_path, tied):
    finished = run(
        "qat", f"model={make_model(tmp_path / 'source', tie_word_embeddings=tied)}", "quant.init=rtn"
    )
    assert json.loads((finished.folder / "model/config.json").read_text())["tie_word_embeddings"] == tied
    assert ("lm_head.weight" in finished.weights) != tied


@pytest.mark.parametrize(
    ("family", "changes", "overrides"),
    [
        ("qwen2", {}, []),
        ("qwen3", {"head_dim": 16}, []),
        ("gemma3_text", {"head_dim": 16}, []),
        ("phi3", {}, []),
        ("gpt_neox", {"tie_word_embeddings": False}, []),
        ("falcon", {}, ["quant.scheme=w4a16"]),
        ("gpt2", {}, ["quant.scheme=w4a16"]),
    ],
)
@pytest.mark.parametrize("recipe", ["qat", "qat-lora"])
def test_other_families_need_no_code(on_chats, trained, tmp_path, recipe, family, changes, overrides):
    finished = on_chats(
        recipe, f"model={make_model(tmp_path / 'source', family, **changes)}", "objective=labels", *overrides
    )
    assert 0.05 < finished.report.quantized_share < 1
    shipped = AutoModelForCausalLM.from_pretrained(finished.model)
    ours, theirs = (model(IDS).logits.log_softmax(-1) for model in (trained(), shipped))
    assert (ours.exp() * (ours - theirs)).sum(-1).mean() < 1e-3
    assert math.isfinite(finished.report.quality.result.perplexity)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (
            "llama",
            {"intermediate_size": 72},
            r"width 72 of 2 layers \(model.layers.0.mlp.down_proj, model.layers.1",
        ),
        ("gpt2", {}, "Use quant.scheme=w4a16"),
        ("inkling2_text", {}, "converts lm_head.weight as it loads"),
    ],
)
def test_a_model_that_the_format_cannot_hold_is_refused_in_the_plan(run, tmp_path, family, changes, message):
    with pytest.raises(hwqat.UserError, match=message):
        run("qat", f"model={make_model(tmp_path / 'source', family, **changes)}", dry_run=True)


@pytest.mark.parametrize("setting", ["lora.dropout=0.1", "lora.dora=true", "lora.quantize_base=true"])
def test_qat_lora_refuses_what_it_could_not_ship(run, setting):
    with pytest.raises(hwqat.UserError, match=setting.partition("=")[0]):
        run("qat-lora", setting, dry_run=True)
