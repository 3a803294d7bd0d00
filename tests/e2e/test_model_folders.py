"""What fine-tuning tools leave in a folder: each tensor and file is explained, carried or named."""

import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import hwqat
from e2e.editing import edit, read, rename_tensors
from hwqat.sources.source import ModelSource
from hwqat.testing import make_model
from hwqat.testing.configs import tiny_config
from shortcuts import load_float

IDS = torch.arange(2, 34).view(1, -1)


@pytest.fixture
def folder(assets, tmp_path):
    return shutil.copytree(assets.model, tmp_path / "source")


def beside_adapter(assets, folder, is_merged, size=1.0, **lora):
    """Put an adapter in the folder, and return the logits of the model that has it once."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", **lora)
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(assets.model), config)
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02 * size)
    tuned.save_pretrained(folder)
    merged = tuned.merge_and_unload()
    if is_merged:
        merged.save_pretrained(folder)
    return merged(IDS).logits


@pytest.mark.parametrize("is_merged", [True, False])
@pytest.mark.parametrize(
    ("base", "lora"),
    [("at hand", {}), ("at hand", {"use_dora": True}), ("gone", {}), ("gone", {"use_rslora": True})],
)
def test_an_adapter_beside_weights_is_applied_once(assets, folder, is_merged, base, lora):
    expected = beside_adapter(assets, folder, is_merged, **lora)
    if base == "gone":
        edit(folder / "adapter_config.json", base_model_name_or_path="/no/such/model")
    torch.testing.assert_close(load_float(folder)(IDS).logits, expected)
    assert any("merged already" in note for note in ModelSource(str(folder)).notes()) == is_merged


def test_an_adapter_too_small_to_trace_is_refused_until_something_tells(assets, folder):
    expected = beside_adapter(assets, folder, is_merged=True, size=1e-3)
    edit(folder / "adapter_config.json", base_model_name_or_path="/no/such/model")
    with pytest.raises(hwqat.UserError, match="nothing shows whether the adapter is merged"):
        ModelSource(str(folder))
    assert ModelSource(str(folder), base=str(folder)).adapter
    (folder / "adapter_model.pt").touch()
    torch.testing.assert_close(load_float(folder)(IDS).logits, expected)


def test_an_adapter_is_refused_on_the_model_that_has_it_merged(assets, folder, tmp_path):
    beside_adapter(assets, folder, is_merged=True)
    (adapter := tmp_path / "adapter").mkdir()
    for file in list(folder.glob("adapter_*")):
        file.rename(adapter / file.name)
    with pytest.raises(hwqat.UserError, match="would get it twice"):
        ModelSource(str(folder), adapter=str(adapter))
    with pytest.raises(hwqat.UserError, match="would get it twice"):
        ModelSource(str(adapter), base=str(folder))


@pytest.mark.parametrize(
    ("family", "kind", "changes", "cause"),
    [
        ("bert", "AutoModelForMaskedLM", {"is_decoder": False}, "an encoder"),
        ("roberta", "AutoModel", {"is_decoder": False}, "an encoder"),
        ("llama", "AutoModel", {}, "saved as a LlamaModel"),
        ("qwen3", "AutoModelForSequenceClassification", {}, "saved as a Qwen3ForSequenceClassification"),
        ("llama", "AutoModelForCausalLM", {"is_causal": False}, "is_causal=false"),
    ],
)
def test_a_model_that_would_come_out_as_another_kind_is_refused(tmp_path, family, kind, changes, cause):
    (config := tiny_config(family, {})).update(changes)
    getattr(transformers, kind).from_config(config).save_pretrained(tmp_path)
    with pytest.raises(hwqat.UserError, match=cause):
        ModelSource(str(tmp_path))


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: f"module._orig_mod.{key}",
        lambda key: f"base_model.model.{key}",
        lambda key: re.sub(r"(layers\.\d\.)", r"\1_checkpoint_wrapped_module._orig_mod.", key),
    ],
)
def test_weights_saved_from_under_a_wrapper_are_the_plain_models(assets, folder, rename):
    rename_tensors(folder, rename)
    edit(folder / "config.json", architectures=["FSDPLlamaForCausalLM"])
    assert load_float(folder)(IDS).logits.equal(load_float(assets.model)(IDS).logits)
    assert not ModelSource(str(folder)).extras


def test_a_part_that_nothing_explains_is_named(folder):
    rename_tensors(folder, lambda key: key.replace("model.norm.", "ema.norm."))
    with pytest.raises(hwqat.UserError, match=r"no place for.*ema\.norm\.weight"):
        ModelSource(str(folder))


def test_code_and_licences_are_carried_and_other_files_named(run, folder, tmp_path):
    own = (
        "from transformers import LlamaForCausalLM\nfrom .size import SIZE\nclass Own(LlamaForCausalLM): ..."
    )
    files = {
        "own.py": own,
        "size.py": "SIZE = 1",
        "LICENSE.txt": "mine",
        "train.py": "",
        "trainer_state.json": "",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
    made = run("quantize", f"model={folder}", "quant.init=rtn", "data.eval=null")
    assert (
        f"The result leaves out these files of {folder}: train.py, trainer_state.json."
        in made.report.plan.notes
    )
    hwqat.export(made.model, "float", tmp_path / "out")
    for result in Path(made.model), tmp_path / "out":
        assert {name for name in files if (result / name).exists()} == {"own.py", "size.py", "LICENSE.txt"}
    assert (
        type(AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)).__name__ == "Own"
    )


def test_a_folder_for_upload_has_no_local_path(run, assets, tmp_path):
    folder = Path(make_model(tmp_path / "source", "gemma3"))
    edit(
        folder / "config.json",
        text_config=read(folder / "config.json")["text_config"] | {"_name_or_path": str(folder)},
    )
    edit(folder / "tokenizer_config.json", sp_model_file=str(folder / "gone.model"))
    made = run("quantize", f"model={folder}", "quant.init=rtn", f"data.eval={assets.text}")
    for file in Path(made.model).iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file


@pytest.mark.parametrize("target", ["llama.cpp", "vllm", "mlx"])
@pytest.mark.parametrize("settings", [["qat"], ["qat", "quant.size=60MB"]])
def test_a_config_alone_gives_a_plan_for_each_runtime(run, tmp_path, target, settings):
    AutoConfig.for_model(
        "llama", hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
    ).save_pretrained(tmp_path / "bare")
    plan = run(*settings, f"model={tmp_path / 'bare'}", f"target={target}", dry_run=True).report.plan
    assert plan.decisions["target"].startswith(target)
    assert "GB" in plan.decisions["memory"]
