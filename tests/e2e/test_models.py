"""Model folders as users have them."""

import io
import json
import os
from pathlib import Path

import pytest
import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hwqat
from hwqat.testing import make_model

pytestmark = pytest.mark.no_checkpoints


@pytest.fixture
def folder(tmp_path):
    return Path(make_model(tmp_path / "source"))


def edit(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def take_weights(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    return model


def test_safetensors_shards_give_the_same_run(run, folder):
    take_weights(folder).save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert run("qat", f"model={folder}").losses == run("qat").losses


def test_bin_shards_give_the_same_run(run, folder):
    state = take_weights(folder).state_dict()
    files = {key: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, key in enumerate(state)}
    for file in set(files.values()):
        torch.save({key: state[key] for key in state if files[key] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    assert run("qat", f"model={folder}").losses == run("qat").losses


def test_a_bin_file_is_never_unpickled_as_code(run, folder, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(take_weights(folder).state_dict() | {"extra": MakesFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(hwqat.UserError, match="never unpickles code"):
        run("full", f"model={folder}")
    assert not (tmp_path / "ran").exists()


def test_a_sentencepiece_base_model_learns_chat_and_keeps_the_template(run, assets, folder):
    for file in [*folder.glob("tokenizer*"), *folder.glob("chat_template*")]:
        file.unlink()
    pieces, text = io.BytesIO(), Path(assets.text).read_text()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.split(".")),
        model_writer=pieces,
        vocab_size=320,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(pieces.getvalue())
    finished = run("qat-lora", f"model={folder}", "data.max_seq_len=128")
    saved = AutoTokenizer.from_pretrained(finished.model)
    expected = sentencepiece.SentencePieceProcessor(model_proto=pieces.getvalue()).encode(
        "the cat sees a dog"
    )
    assert saved("the cat sees a dog", add_special_tokens=False).input_ids == expected
    assert saved.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<s>User:\nhi\n"


def test_remote_code_runs_only_when_asked_for(run, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "mine.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(LlamaConfig):\n    model_type = 'mine'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    auto_map = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    edit(folder / "config.json", model_type="mine", auto_map=auto_map)
    with pytest.raises(hwqat.UserError, match="trust_remote_code=true"):
        run("qat", f"model={folder}")
    assert not (tmp_path / "ran").exists()
    assert run("qat", f"model={folder}", "trust_remote_code=true").losses == run("qat").losses


def test_the_generation_config_is_kept(run, folder):
    edit(folder / "generation_config.json", eos_token_id=[0, 1], temperature=0.6)
    saved = json.loads((run("qat", f"model={folder}").folder / "model/generation_config.json").read_text())
    assert (saved["eos_token_id"], saved["temperature"]) == ([0, 1], 0.6)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "Cannot read the weights"),
        (lambda f: (f / "model.safetensors").unlink(), "Cannot read the weights"),
        (lambda f: (f / "config.json").unlink(), "Cannot read the config"),
        (lambda f: [p.unlink() for p in f.glob("tokenizer*")], "tokenizer"),
        (lambda f: edit(f / "config.json", num_hidden_layers=3), "lacks 9 of its weights"),
        (
            lambda f: edit(f / "config.json", quantization_config={"quant_method": "gptq"}),
            "quantized with gptq",
        ),
    ],
)
def test_a_damaged_folder_is_named_with_the_cause(run, folder, damage, message):
    damage(folder)
    with pytest.raises(hwqat.UserError, match=message):
        run("full", f"model={folder}")


def test_a_default_run_loads_the_float_model_once(run, assets, monkeypatch):
    loaded, load = [], AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        AutoModelForCausalLM,
        "from_pretrained",
        lambda name, **given: loaded.append(name) or load(name, **given),
    )
    run("qat", "data.train=self", "objective=auto", "data.max_seq_len=8", "quant.calibration_tokens=64")
    assert (loaded[0], loaded.count(assets.model)) == (assets.model, 1)


def test_weights_that_are_stored_wider_than_the_config_says_are_trained_as_stored(run, folder):
    edit(folder / "config.json", dtype="bfloat16")
    assert run("full", f"model={folder}").losses == run("full").losses
