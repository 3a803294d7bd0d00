"""A folder's weights are read exactly as they are stored, and only from the files that hold them."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hwqat
from hwqat.sources.source import ModelSource
from hwqat.testing import make_model


def strays(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({key: (x / 2).half() for key, x in tensors.items()}, folder / "model_old.safetensors")
    (folder / "model.fp16.safetensors").write_text("a pointer to a file that was never fetched")


def shards(folder):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder, max_shard_size="100KB")
    (folder / "model.safetensors").unlink(missing_ok=True)


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def renamed(folder):
    path = folder / "model.safetensors"
    save_file({key.removeprefix("model."): x.clone() for key, x in load_file(path).items()}, path)


def opened(folder):
    source = ModelSource(str(folder))
    return source.float_model(source.float_weights(), torch.float32).state_dict()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("change", [strays, shards, pickled, renamed])
def test_fp32_weights_open_exactly_whatever_the_config_says(tmp_path, change, dtype):
    expected = AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "clean")).state_dict()
    change(folder := Path(make_model(tmp_path / "changed")))
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": dtype}))
    torch.testing.assert_close(opened(folder), expected, rtol=0, atol=0)


def test_an_adapter_in_the_models_own_folder_is_merged(tmp_path):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(make_model(tmp_path))
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(opened(tmp_path), model.merge_and_unload().state_dict())
    with pytest.raises(hwqat.UserError, match="an adapter of its own"):
        ModelSource(str(tmp_path), adapter="owner/other")


def test_an_export_replaces_no_folder_that_only_has_tensors(tmp_path):
    (mine := tmp_path / "mine").mkdir()
    save_file({"probe": torch.ones(1)}, mine / "model.safetensors")
    with pytest.raises(hwqat.UserError, match="something other than a model"):
        hwqat.export(make_model(tmp_path / "source"), "float", mine, overwrite=True)
