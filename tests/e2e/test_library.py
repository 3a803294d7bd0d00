"""`hwqat.prepare`, `calibrate`, `save` and `export`, in the user's own trainer or loop."""

import copy
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import gguf
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import hwqat
from hwqat.testing import make_model

pytestmark = pytest.mark.default_tokens

IDS = torch.arange(2, 42).view(2, 20)
ARGUMENTS = {"max_steps": 20, "save_steps": 10, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
ARGUMENTS |= {"report_to": [], "use_cpu": True, "disable_tqdm": True, "bf16": False}
LORA = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


@pytest.fixture(scope="module")
def tokenizer(assets):
    return AutoTokenizer.from_pretrained(assets.model)


@pytest.fixture(scope="module")
def rows(assets, tokenizer):
    return torch.tensor(tokenizer(Path(assets.text).read_text()).input_ids[: 32 * 32]).view(32, 32)


@pytest.fixture
def load(assets):
    def load(folder=assets.model, lora=None):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(folder)
        return model if lora is None else peft.get_peft_model(model, peft.LoraConfig(**LORA | lora))

    return load


@torch.no_grad()
def logits(model, ids=IDS):
    return model.eval()(input_ids=ids).logits.float()


def kl(model, other, ids):
    p, q = (logits(one, ids).log_softmax(-1) for one in (model, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


def logits_without_hwqat(*folders):
    script = (
        "import sys; sys.modules['hwqat'] = None; import json, torch, transformers as t;"
        "load, ids = t.AutoModelForCausalLM.from_pretrained, torch.arange(2, 42).view(2, 20);"
        "print(json.dumps([load(folder)(ids).logits.tolist() for folder in sys.argv[1:]]))"
    )
    done = subprocess.run([sys.executable, "-c", script, *folders], capture_output=True, check=True)
    return torch.tensor(json.loads(done.stdout.splitlines()[-1]))


def with_trainer(model, rows, tokenizer, folder, **changes):
    data = [{"input_ids": row, "labels": row} for row in rows]
    return Trainer(model, TrainingArguments(folder, **ARGUMENTS | changes), train_dataset=data)


def with_sft(model, rows, tokenizer, folder, **changes):
    data = datasets.Dataset.from_dict({"text": tokenizer.batch_decode(rows)})
    return SFTTrainer(
        model, SFTConfig(folder, **ARGUMENTS | changes), train_dataset=data, processing_class=tokenizer
    )


def test_what_trainer_and_sft_trainer_made_loads_without_hwqat_with_the_trained_logits(
    load, rows, tokenizer, tmp_path
):
    models = {with_trainer: load(), with_sft: load(lora={})}
    for make, model in models.items():
        hwqat.prepare(model, scheme="w4a16")
        hwqat.calibrate(model, rows.split(8))
        before = model(input_ids=rows, labels=rows).loss
        make(model, rows, tokenizer, tmp_path / make.__name__).train()
        assert model(input_ids=rows, labels=rows).loss < 0.98 * before
        hwqat.save(model, tmp_path / make.__name__, tokenizer=tokenizer)
        assert (tmp_path / make.__name__ / "checkpoint-10").is_dir()
        assert "model.layers.0.mlp.up_proj.weight_packed" in load_file(
            tmp_path / make.__name__ / "model.safetensors"
        )
    found = logits_without_hwqat(*(tmp_path / make.__name__ for make in models))
    torch.testing.assert_close(
        found, torch.stack([logits(model) for model in models.values()]), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(("make", "lora"), [(with_trainer, None), (with_sft, {})])
def test_a_trainers_own_checkpoint_resumes_to_the_unbroken_model(load, rows, tokenizer, tmp_path, make, lora):
    for name, checkpoint in ("whole", None), ("resumed", str(tmp_path / "whole/checkpoint-10")):
        model = hwqat.prepare(load(lora=lora), "w4a8")
        if not checkpoint or lora is not None:  # an adapter's checkpoint does not hold the calibrated base
            hwqat.calibrate(model, rows)
        make(model, rows, tokenizer, tmp_path / name).train(resume_from_checkpoint=checkpoint)
        hwqat.save(model, tmp_path / name)
    saved = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "resumed"))
    torch.testing.assert_close(*saved, rtol=0, atol=0)


@pytest.mark.parametrize(("make", "is_noted"), [(with_trainer, False), (with_sft, True)])
def test_a_loss_that_goes_round_a_quantized_head_is_noted(
    load, rows, tokenizer, tmp_path, capsys, make, is_noted
):
    make(hwqat.prepare(load(), "q4_0"), rows, tokenizer, tmp_path, max_steps=2).train()
    assert ("sees the head unrounded" in capsys.readouterr().err) == is_noted


def test_the_manuals_script_runs(assets, tmp_path, monkeypatch):
    page = Path(__file__).parents[2].joinpath("docs/library.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    make_model(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    shutil.copy(assets.text, "text.txt")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {})
    assert gguf.GGMLQuantizationType.Q4_0 in {
        one.tensor_type for one in gguf.GGUFReader("out/model.gguf").tensors
    }


@pytest.mark.parametrize("scheme", ["w2a16", "w4a8", "w8a16", "q8_0", "fp8"])
def test_at_one_rate_scales_move_by_about_the_share_that_weights_do(load, rows, scheme):
    model = hwqat.prepare(load(), scheme)
    layer, optimizer = model.model.layers[0].mlp.up_proj, torch.optim.AdamW(model.parameters(), lr=1e-3)
    weight, scales = layer.weight.detach().clone(), layer.params().scales
    model(input_ids=rows, labels=rows).loss.backward()
    optimizer.step()
    of_weights = (layer.weight - weight).abs().mean() / weight.abs().mean()
    assert 0.3 < (layer.learnt_scales() / scales - 1).abs().mean() / of_weights < 1.5


@pytest.mark.parametrize(
    ("family", "changes", "keys", "lora"),
    [
        ("llama", {}, {"scheme": "q4_0"}, None),
        ("llama", {}, {"scheme": "w3a16", "symmetric": False, "skip": ["o_proj"]}, {"use_rslora": True}),
        ("llama", {}, {"init": "rtn", "layers": ["down_proj=w8a16"]}, None),
        ("gpt2", {}, {}, {"fan_in_fan_out": True}),
        ("mixtral", {"num_local_experts": 4}, {}, None),
    ],
)
def test_a_bare_loop_trains_what_is_saved(load, rows, tokenizer, tmp_path, family, changes, keys, lora):
    model = hwqat.prepare(load(make_model(tmp_path / "source", family, **changes), lora), **keys)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(4):
        losses.append(model(input_ids=rows, labels=rows).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    hwqat.save(model, tmp_path / "saved", tokenizer=tokenizer)
    torch.testing.assert_close(logits(load(tmp_path / "saved")), logits(model), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits(copy.deepcopy(model)), logits(model))
    if keys.get("scheme") == "q4_0":
        hwqat.export(tmp_path / "saved", "gguf", tmp_path / "model.gguf")
        assert "Q4_0" in {
            tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors
        }


def test_the_calls_give_what_the_quantize_recipe_gives(load, run, rows, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": rows.flatten()[:256].tolist()}))
    made = run(
        "quantize",
        "quant.scheme=w4a16",
        f"data.train={data}",
        "data.max_seq_len=256",
        "quant.calibration_tokens=256",
    )
    model = hwqat.prepare(load(), calibration_tokens=256)
    hwqat.calibrate(model, [rows.flatten()[:256]])
    hwqat.save(model, tmp_path / "saved")
    torch.testing.assert_close(load_file(tmp_path / "saved/model.safetensors"), made.weights, rtol=0, atol=0)


def test_calibration_keeps_a_trained_adapter_and_beats_rounding(load, rows):
    model = load(lora={"init_lora_weights": False})
    merged = copy.deepcopy(model).merge_and_unload()
    rounded = kl(merged, hwqat.prepare(model), rows)
    hwqat.calibrate(model, rows)
    assert kl(merged, model, rows) < 0.5 * rounded


def test_padding_is_not_calibrated_on(load, rows):
    mask = (torch.arange(32) >= torch.arange(32)[:, None] % 7).long()
    padded, bare = hwqat.prepare(load()), hwqat.prepare(load())
    hwqat.calibrate(padded, [transformers.BatchEncoding({"input_ids": rows * mask, "attention_mask": mask})])
    hwqat.calibrate(bare, (row[real.bool()] for row, real in zip(rows, mask, strict=True)))
    torch.testing.assert_close(padded.state_dict(), bare.state_dict(), rtol=0, atol=0)


def test_layers_follow_autocast_and_a_cast_of_the_model(load, rows):
    model = hwqat.prepare(load(), "w4a8", embedding="int8")
    layer, expected = model.model.layers[0].mlp.up_proj, logits(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.ones(1, 64)).dtype == torch.bfloat16
        loss = model(input_ids=rows, labels=rows).loss
    loss.backward()
    assert layer.weight.grad.dtype == layer.scales.grad.dtype == torch.float32
    assert torch.equal(logits(model), expected)
    assert (logits(model.bfloat16()) - expected).norm() < 0.15 * expected.norm()


def test_save_replaces_a_model_only_when_told_and_never_a_users_file(load, assets, tmp_path):
    source, other = (Path(make_model(tmp_path / name)) for name in ("source", "other"))
    for name in "notes.txt", "model_best.safetensors":
        (other / name).write_text("mine")
    model, before = hwqat.prepare(load(source)), (source / "model.safetensors").read_bytes()
    for folder, overwrite, message in (other, False, "overwrite=True"), (source, True, "is made from"):
        with pytest.raises(hwqat.UserError, match=message):
            hwqat.save(model, folder, overwrite=overwrite)
        assert (folder / "model.safetensors").read_bytes() == before
    for templates in {"default": "a", "tool_use": "b"}, {"default": "c", "rag": "d"}, "e":
        tokenizer = AutoTokenizer.from_pretrained(assets.model)
        tokenizer.chat_template = templates
        hwqat.save(model, other, tokenizer=tokenizer, overwrite=True)
        assert AutoTokenizer.from_pretrained(other).chat_template == templates
    assert {(other / name).read_text() for name in ("notes.txt", "model_best.safetensors")} == {"mine"}
    torch.testing.assert_close(logits(load(other)), logits(model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda model: model, None),
        (lambda model: model.resize_token_embeddings(352), "lm_head was replaced"),
        (lambda model: model.bfloat16(), "cast to torch.bfloat16"),
        (lambda model: peft.get_peft_model(model, peft.LoraConfig(**LORA)), "reach only float layers"),
    ],
)
def test_a_costly_change_after_prepare_is_noted(load, tokenizer, tmp_path, capsys, change, note):
    model = load(make_model(tmp_path / "source", tie_word_embeddings=False))
    change(hwqat.prepare(model, embedding="int8", skip=["down_proj"]))
    hwqat.save(model, tmp_path / "saved", tokenizer=tokenizer)
    said = capsys.readouterr().err
    assert note in said if note else "Note" not in said


def test_a_checkpoint_opened_as_a_model_is_noted_and_can_get_its_scales_back(load, rows, tmp_path, capsys):
    hwqat.calibrate(model := hwqat.prepare(load()), rows)
    model.save_pretrained(tmp_path)
    opened = hwqat.prepare(load(tmp_path))
    assert "scales from_pretrained has dropped" in capsys.readouterr().err
    opened.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert torch.equal(logits(opened), logits(model))


@pytest.mark.parametrize(
    ("lora", "call", "message"),
    [
        (None, lambda model: hwqat.prepare(model, "w4a61"), "Did you mean w4a16"),
        (None, lambda model: hwqat.prepare(model, groupsize=64), "Did you mean quant.group_size"),
        (None, lambda model: hwqat.prepare(model, group_size=48), "does not divide"),
        (None, lambda model: hwqat.prepare(model, start_step=3), "hwqat's own trainer"),
        (None, lambda model: hwqat.prepare(model.half()), "fp32 or bf16"),
        (None, lambda model: hwqat.prepare(model.model), "which LlamaModel is not"),
        (None, lambda model: hwqat.prepare(model.lm_head), "transformers or peft model"),
        (None, lambda model: hwqat.calibrate(model, IDS), "hwqat.prepare has been called on"),
        (
            None,
            lambda model: hwqat.save(hwqat.prepare(copy.deepcopy(model)), "m", tokenizer="t"),
            "not a str",
        ),
        (None, lambda model: hwqat.export(model, "gguf", "m.gguf"), "takes a folder"),
        ({"use_dora": True}, hwqat.prepare, "DoRA"),
        ({"modules_to_save": ["norm"]}, hwqat.prepare, "modules_to_save"),
        ({"target_modules": ["lm_head"]}, hwqat.prepare, "wrapped lm_head"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_the_model_as_it_was(load, lora, call, message):
    model = load(lora=lora)
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(hwqat.UserError, match=message):
        call(model)
    assert [type(module) for module in model.modules()] == kinds


@pytest.mark.parametrize("batches", [[], ["some text"], [{"text": "a"}], [IDS.float()], [IDS + 320]])
def test_batches_that_are_no_tokens_are_refused(load, batches):
    with pytest.raises(hwqat.UserError, match="calibration batch"):
        hwqat.calibrate(hwqat.prepare(load()), batches)


def test_a_second_prepare_is_refused(load):
    with pytest.raises(hwqat.UserError, match="prepared already"):
        hwqat.prepare(hwqat.prepare(load()))


UNTOUCHED = """
import os, random, sys, numpy, torch, peft, transformers
from transformers.models.llama import modeling_llama as llama
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
owners = [torch, torch.nn, torch.nn.functional, torch.nn.init, torch.nn.Module, torch.nn.Linear, torch.Tensor]
owners += [torch.nn.Embedding, peft.tuners.lora.Linear, transformers.PreTrainedModel, llama]
owners += [value for value in vars(llama).values() if isinstance(value, type)]
tables = [*map(vars, owners), transformers.AttentionInterface._global_mapping]
before = [dict(table) for table in tables]

def state():
    changed = [name for old, new in zip(before, tables) for name in old if new.get(name) is not old[name]]
    generators = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return changed, len(tables[-1]), generators, torch.get_default_dtype(), torch.is_grad_enabled()

def during_a_pass(module, args):
    seen.append(state()[0] if module._get_name().endswith("Linear") else [])

start, seen = state(), []
import hwqat
with torch.nn.modules.module.register_module_forward_pre_hook(during_a_pass):
    hwqat.prepare(model, "q4_0")
    hwqat.calibrate(model, torch.arange(2, 42).view(2, 20))
    hwqat.save(model, "saved", tokenizer=tokenizer)
    hwqat.export("saved", "gguf", "model.gguf")
    data = {"train": sys.argv[2], "max_seq_len": 16, "max_eval_tokens": 16}
    hwqat.run("qat-lora", "cpu", {"model": sys.argv[1], "data": data, "train.steps": 1, "quant.init": "rtn"})
assert state() == start, state()[0]
assert seen and not any(seen), next(filter(None, seen))
"""


def test_using_hwqat_patches_no_global_and_leaves_the_generators_alone(assets, tmp_path):
    command = [sys.executable, "-c", UNTOUCHED, assets.model, assets.text]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_calibrated_peft_model_resumes_as_if_unbroken(load, rows, tokenizer, tmp_path):
    short = {"max_steps": 4, "save_steps": 2}
    whole, resumed = (hwqat.prepare(load(lora={}), "w3a16") for _ in range(2))
    hwqat.calibrate(whole, rows)
    with_trainer(whole, rows, tokenizer, tmp_path / "whole", **short).train()
    with_trainer(resumed, rows, tokenizer, tmp_path / "resumed", **short).train(
        str(tmp_path / "whole/checkpoint-2")
    )
    assert logits(resumed).equal(logits(whole))
    again = hwqat.prepare(load(lora={}), "w3a16")
    again.load_adapter(str(tmp_path / "resumed/checkpoint-4"), "default")
    assert logits(again).equal(logits(whole))
