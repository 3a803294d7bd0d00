"""Each recipe beside QAT, against peft, transformers, lm-eval or a formula."""

import json
import math
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import hwqat
from hwqat.testing import make_model
from shortcuts import load_float

pytestmark = pytest.mark.no_checkpoints

IDS = torch.arange(2, 42).view(2, 20)
load = AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dora", [False, True])
def test_peft_loads_the_adapter_and_computes_the_merged_model(run, tmp_path, family, dora):
    base = make_model(tmp_path / "base", family)
    finished = run("lora", f"model={base}", f"lora.dora={dora}", "optimizer.lr=1e-2")
    adapted = PeftModel.from_pretrained(load(base), finished.folder / "adapter")(IDS).logits
    torch.testing.assert_close(adapted, load(finished.model)(IDS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(adapted, load(base)(IDS).logits, atol=1e-2)
    ours = load_float(str(finished.folder / "adapter"))
    torch.testing.assert_close(adapted, ours(IDS).logits, atol=1e-4, rtol=0)


def test_only_the_targets_are_adapted(run, assets):
    before, after = load(assets.model).state_dict(), run("lora", "lora.targets=q_proj").weights
    changed = [key for key in after if not torch.equal(before[key], after[key])]
    assert changed == [f"model.layers.{n}.self_attn.q_proj.weight" for n in (0, 1)]
    with pytest.raises(hwqat.UserError, match="Did you mean q_proj"):
        run("lora", "lora.targets=q_prj", dry_run=True)


@pytest.mark.parametrize("dora", [False, True])
def test_qlora_is_lora_on_the_rounded_model(run, assets, dora):
    packed = run("lora", "lora.quantize_base=true", f"lora.dora={dora}")
    expanded = run("lora", f"model={assets.quantized}", f"lora.dora={dora}")
    assert packed.losses == pytest.approx(expanded.losses, rel=1e-5)
    torch.testing.assert_close(packed.weights, expanded.weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lora", ["lora.rank=4", "lora=null"])
@pytest.mark.parametrize("scheme", ["null", "w4a8"])
def test_dpo_starts_at_ln_2_and_learns_a_margin(run, lora, scheme):
    metrics = run("dpo", lora, f"quant.scheme={scheme}", "train.steps=20").metrics
    assert metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    last = metrics[-1]
    assert last["reward_margin"] == pytest.approx(last["reward_chosen"] - last["reward_rejected"], abs=1e-5)
    assert last["reward_margin"] > 0.1
    assert last["reward_accuracy"] == 1


@pytest.mark.parametrize("lora", ["lora.rank=4", "lora=null"])
def test_dpos_loss_follows_its_formula_against_the_unchanged_reference(run, assets, tmp_path, lora):
    pair = {"prompt": "the cat", "chosen": "a dog sees", "rejected": "no"}
    (tmp_path / "pair.jsonl").write_text(json.dumps(pair))
    settings = f"data.eval={tmp_path / 'pair.jsonl'}", "train.eval_every=3", "beta=0.5", "label_smoothing=0.2"
    finished, tokenizer = run("dpo", lora, *settings), AutoTokenizer.from_pretrained(assets.model)
    prompt = tokenizer("<|start|>user\nthe cat<|end|>\n<|start|>assistant\n").input_ids

    def log_prob(model, side):
        answer = tokenizer(pair[side] + "<|end|>").input_ids
        labels = torch.tensor([[-100] * len(prompt) + answer])
        return -load(model)(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)

    chosen, rejected = (
        log_prob(finished.model, side) - log_prob(assets.model, side) for side in ("chosen", "rejected")
    )
    margin = 0.5 * (chosen - rejected)
    expected = 0.8 * math.log1p(math.exp(-margin)) + 0.2 * math.log1p(math.exp(margin))
    assert finished.metrics[-1]["val_loss"] == pytest.approx(expected, abs=1e-3)


def test_distill_mixes_the_label_loss_with_the_kl(run):
    assert run("distill", "kd_ratio=0").losses == pytest.approx(run("full").losses, rel=1e-6)
    finished = run("distill", "kd_ratio=0.25", "lora.rank=4", "quant.scheme=w4a16")
    row = finished.metrics[0]
    assert row["loss"] == pytest.approx(0.75 * row["label_loss"] + 0.25 * row["kl"], rel=1e-5)
    assert finished.report.quantized_share > 0.5


def test_a_teacher_with_another_tokenizer_is_refused(run, tmp_path):
    file = Path(make_model(tmp_path / "other"), "tokenizer.json")
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(hwqat.UserError, match="must share a tokenizer, but 2 of"):
        run("distill", f"teacher={file.parent}", dry_run=True)


@pytest.mark.parametrize("kind", ["model", "quantized"])
def test_greedy_generation_is_transformers(run, assets, capsys, kind):
    folder = getattr(assets, kind)
    finished = run("generate", f"model={folder}", "system=a dog", "max_new_tokens=12")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "system", "content": "a dog"}, {"role": "user", "content": "the cat"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert capsys.readouterr().out == finished.report.text + "\n"
    written = load(folder).generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
    assert finished.report.text == tokenizer.decode(written, skip_special_tokens=True)
    speed = json.loads((finished.folder / "report.json").read_text())["speed"]
    assert speed["tokens_per_second"] == pytest.approx(len(written) / speed["seconds"])


def test_sampling_follows_the_seed_and_the_cut_offs(run):
    def text(*settings):
        return run("generate", "max_new_tokens=12", *settings).report.text

    assert text("temperature=1") == text("temperature=1") != text("temperature=1", "seed=1")
    assert text("temperature=1", "top_k=1") == text("temperature=1", "top_p=1e-6") == text()


@pytest.mark.parametrize("kind", ["model", "quantized"])
def test_perplexity_is_lm_evals(run, assets, tmp_path, own_task, kind):
    text = "the cat sees a dog. my sister paints the old king."
    (tmp_path / "doc.txt").write_text("<|end|>" + text)  # lm-eval starts a document with this token
    report = run(
        "eval",
        f"model={getattr(assets, kind)}",
        f"tasks={own_task(text)}",
        f"data.eval={tmp_path / 'doc.txt'}",
    ).report
    ours = report.quality.result.perplexity ** (report.quality.tokens / len(text))
    assert ours == pytest.approx(report.tasks["mine"]["byte_perplexity"], rel=1e-5)
