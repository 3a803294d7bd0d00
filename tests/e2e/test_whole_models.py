"""A result has every tensor of its source and computes its source's function, or the plan refuses it."""

import errno
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSpeechSeq2Seq,
)
from transformers.models.llama.modeling_llama import LlamaMLP

import hwqat
from hwqat.sources.source import ModelSource
from hwqat.testing import make_model
from shortcuts import load_float, load_for_inference

pytestmark = pytest.mark.no_checkpoints

IDS = torch.arange(2, 34).view(1, -1)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA4 = EXPERTS | {"intermediate_size_mlp": 128, "head_dim": 16}


@pytest.fixture
def folder(tmp_path):
    return Path(make_model(tmp_path / "source"))


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file({key: x.clone() for key, x in load_file(path).items()} | tensors, path, {"format": "pt"})


def whisper():
    sizes = {f"{part}_{size}": 2 for part in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    return AutoModelForSpeechSeq2Seq.from_config(AutoConfig.for_model("whisper", d_model=8, **sizes))


def test_an_encoder_decoder_is_refused_by_name(run, folder):
    whisper().save_pretrained(folder)
    with pytest.raises(hwqat.UserError, match=r"type whisper.*encoder would be lost"):
        run("quantize", f"model={folder}", dry_run=True)


@pytest.mark.parametrize("key", ["model.layers.0.mlp.up_proj.bias", "model.layers.2.input_layernorm.weight"])
def test_a_tensor_without_a_place_is_named(folder, tmp_path, key):
    add_tensors(folder, {key: torch.ones(128)})
    with pytest.raises(hwqat.UserError, match=f"no place for.*{key}"):
        hwqat.export(str(folder), "float", tmp_path / "out")


@pytest.mark.parametrize("scheme", ["w4a16", "iq4_nl"])
def test_further_heads_reach_the_result_and_its_export(run, folder, tmp_path, scheme):
    heads = {"v_head.weight": torch.ones(1, 64), "mtp.fc.weight": torch.arange(6.0).view(2, 3).bfloat16()}
    add_tensors(folder, heads)
    finished = run(
        "quantize", f"model={folder}", f"quant.scheme={scheme}", "quant.init=rtn", "data.train=null"
    )
    assert any("2 tensors of further heads" in note for note in finished.report.plan.notes)
    hwqat.export(finished.model, "float", tmp_path / "out")
    files = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert all(load_file(tmp_path / "out" / files[key])[key].equal(x) for key, x in heads.items())
    assert not AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)[1][
        "missing_keys"
    ]


def test_the_constants_that_older_libraries_saved_are_no_loss(tmp_path):
    folder = Path(make_model(tmp_path, "gpt2"))
    expected = load_float(folder)(IDS).logits
    constants = {
        "bias": torch.ones(1, 1, 8, 8),
        "masked_bias": torch.ones(()),
        "rotary.inv_freq": torch.ones(8),
    }
    add_tensors(folder, {f"transformer.h.0.attn.{key}": x for key, x in constants.items()})
    assert load_float(folder)(IDS).logits.equal(expected)


def test_a_stored_head_is_kept_though_the_config_ties_it(folder, tmp_path):
    add_tensors(folder, {"lm_head.weight": (head := torch.linspace(-1, 1, 320 * 64).view(320, 64))})
    hwqat.export(str(folder), "float", tmp_path / "out")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").lm_head.weight.equal(head)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_dry_run_refuses_a_truncated_or_absent_file(run, folder, name):
    if name.endswith(".bin"):
        torch.save(load_file(folder / "model.safetensors"), folder / name)
        (folder / "model.safetensors").unlink()
    (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    with pytest.raises(hwqat.UserError, match=f"Cannot read the weights in {name}"):
        run("qat", f"model={folder}", dry_run=True)
    (folder / name).unlink()
    with pytest.raises(hwqat.UserError, match=r"it has no model\.safetensors"):
        run("qat", f"model={folder}", dry_run=True)


@pytest.mark.parametrize(
    ("error", "cause"),
    [(MemoryError(), "out of memory"), (OSError(errno.ENOSPC, "No space left on device"), "disk|space")],
)
def test_a_failure_of_the_machine_is_not_blamed_on_the_weights(run, monkeypatch, error, cause):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", fail)
    with pytest.raises(hwqat.RunError, match=cause):
        run("eval")


def test_a_damaged_generation_config_is_not_replaced_by_defaults(run, folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 7],}')
    with pytest.raises(hwqat.UserError, match=r"generation_config\.json"):
        run("quantize", f"model={folder}", dry_run=True)


def test_weights_and_settings_beside_the_model_are_named(run, folder):
    for name in "mtp.safetensors", "preprocessor_config.json":
        (folder / name).touch()
    notes = run("quantize", f"model={folder}", dry_run=True).report.plan.notes
    assert (
        f"The result leaves out these files of {folder}: mtp.safetensors, preprocessor_config.json." in notes
    )


def test_an_adapters_own_chat_template_is_taken(run):
    adapter = run("lora").folder / "adapter"
    (adapter / "tokenizer_config.json").unlink()
    (adapter / "chat_template.jinja").write_text("mine")
    assert ModelSource(str(adapter)).tokenizer.chat_template == "mine"


def test_an_export_blames_nan_on_its_source(folder, tmp_path):
    add_tensors(folder, {"model.norm.weight": torch.full((64,), torch.nan)})
    with pytest.raises(hwqat.UserError, match=r"NaN in model\.norm\.weight"):
        hwqat.export(folder, "float", tmp_path / "out")


def test_eval_gives_the_size_that_the_model_is_stored_in(run, tmp_path):
    source = make_model(tmp_path / "source", dtype=torch.bfloat16)
    made = run("quantize", f"model={source}", "quant.scheme=w4a16", "quant.init=rtn")
    for model in source, made.model:
        stored = sum(x.nbytes for x in load_file(f"{model}/model.safetensors").values())
        assert run("eval", f"model={model}").report.quality.result.bytes == stored


@pytest.mark.parametrize(
    ("family", "sizes", "skip"), [("phimoe", EXPERTS, "[]"), ("llama4_text", LLAMA4, "experts")]
)
def test_a_router_that_derives_from_a_linear_layer_stays_in_float(run, tmp_path, family, sizes, skip):
    source = make_model(tmp_path / "source", family, **sizes)
    settings = "quant.scheme=w4a16", f"quant.skip={skip}", "train.steps=1", "quant.calibration_tokens=64"
    finished = run("qat", f"model={source}", *settings)
    assert {layer.scheme for layer in finished.report.layers if "router" in layer.name} == {"float32"}
    theirs = AutoModelForCausalLM.from_pretrained(finished.model)(IDS).logits
    torch.testing.assert_close(
        load_for_inference(finished.model).module(IDS).logits, theirs, rtol=0, atol=1e-3
    )


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_layer_with_its_own_forward_keeps_it_and_the_plan_says_so(run, monkeypatch):
    start = LlamaMLP.__init__

    def with_doubling(self, config):
        start(self, config)
        self.up_proj = Doubling(config.hidden_size, config.intermediate_size, bias=False)

    monkeypatch.setattr(LlamaMLP, "__init__", with_doubling)
    finished = run("qat", "quant.scheme=w8a16", "quant.init=rtn", "optimizer.lr=0", "train.steps=1")
    assert "Doubling layers in float" in finished.report.plan.decisions["scheme"]
    assert max(finished.losses[0], finished.report.quality.result.kl) < 1e-2
    with pytest.raises(hwqat.UserError, match="has code of its own"):
        run("lora", "lora.targets=up_proj", dry_run=True)


def test_a_live_model_with_a_layer_that_no_folder_can_keep_is_refused(assets):
    model = ModelSource(assets.model).load_with_transformers()
    model.model.layers[0].mlp.up_proj = Doubling(64, 128, bias=False)
    with pytest.raises(hwqat.UserError, match="up_proj is a Doubling with code of its own"):
        hwqat.prepare(model, "w4a16")
