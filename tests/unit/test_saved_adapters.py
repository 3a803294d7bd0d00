"""Whatever peft saved, the merged model gives the logits of peft's own, or the adapter is refused."""

import json
from pathlib import Path

import peft
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import hwqat
from hwqat.sources.source import ModelSource
from hwqat.testing import make_model

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

LINEAR = {"target_modules": ["q_proj", "down_proj"]}
FAMILIES = {
    "tied": {},
    "untied": {"tie_word_embeddings": False},
    "biased": {"attention_bias": True},
    "gpt2": {"family": "gpt2"},
    "gemma": {"family": "gemma2", "head_dim": 16},
    "experts": {"family": "mixtral", "num_local_experts": 4},
}


def lora(**settings):
    return LoraConfig(**LINEAR | settings)


# The base, the adapter's config, and the vocabulary that the base was resized to.
MERGED = {
    "dora": ("tied", lora(use_dora=True), None),
    "rslora-patterns": (
        "tied",
        lora(use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"down_proj": 3}),
        None,
    ),
    "pissa": ("tied", lora(init_lora_weights="pissa"), None),
    "olora": ("tied", lora(init_lora_weights="olora"), None),
    "bias": ("biased", lora(bias="all"), None),
    "lora_bias": ("tied", lora(lora_bias=True), None),
    "saved-head": ("tied", lora(modules_to_save=["lm_head"]), None),
    "saved-embedding": ("tied", lora(modules_to_save=["embed_tokens"]), None),
    "saved-both": ("gemma", lora(modules_to_save=["embed_tokens", "lm_head", "norm"]), None),
    "saved-and-tied": ("tied", lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True), None),
    "on-embedding": ("gemma", lora(target_modules=["embed_tokens"]), None),
    "on-head": ("tied", lora(target_modules=["lm_head"]), None),
    "on-both-tied": (
        "tied",
        lora(target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True),
        None,
    ),
    "tokens": ("tied", lora(trainable_token_indices=[3, 319]), None),
    "new-tokens": ("tied", lora(trainable_token_indices=[320, 321]), 322),
    "only-tokens": ("untied", peft.TrainableTokensConfig(token_indices=[3]), None),
    "grown": ("tied", lora(), 328),
    "grown-saved": ("untied", lora(modules_to_save=["embed_tokens", "lm_head"]), 328),
    "shrunk": ("untied", lora(), 312),
    "conv1d": ("gpt2", lora(target_modules=["c_attn"], fan_in_fan_out=True), None),
    "parameters": ("experts", lora(target_modules=[], target_parameters=["gate_up_proj", "down_proj"]), None),
    "ia3": ("tied", peft.IA3Config(**LINEAR, feedforward_modules=["down_proj"]), None),
    "loha": ("tied", peft.LoHaConfig(**LINEAR), None),
    "vera": ("tied", peft.VeraConfig(**LINEAR, r=4), None),
    "norms": ("tied", peft.LNTuningConfig(target_modules=["input_layernorm"]), None),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: make_model(tmp_path_factory.mktemp(name), **changes) for name, changes in FAMILIES.items()}


def adapt(base, config, folder, vocabulary=None, **saving):
    """Saves an adapter whose every trainable tensor has moved, and returns peft's model."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(model.config.vocab_size).flip(0).view(2, -1)).logits


def exported(model, folder):
    hwqat.export(str(model), "float", folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def edit(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize("case", MERGED)
def test_an_export_gives_the_logits_of_pefts_own_model(bases, tmp_path, case):
    base, config, vocabulary = MERGED[case]
    expected = logits(adapt(bases[base], config, tmp_path / "adapter", vocabulary))
    found = logits(exported(tmp_path / "adapter", tmp_path / "out"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
        (
            "qwen3_5",
            {"target_modules": r"model\.layers\.1\..*_proj", "alpha_pattern": {"^model.*up_proj": 3}},
        ),
        ("llama4", {"target_modules": ["q_proj", "lm_head"], "rank_pattern": {"model.layers.0.*": 2}}),
        ("llama4", {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
    ],
)
def test_an_adapter_of_the_language_model_alone_is_merged_into_its_wrapper(tmp_path, family, settings):
    adapted = adapt(base := make_model(tmp_path / "base", family), lora(**settings), tmp_path / "adapter")
    hwqat.export(str(tmp_path / "adapter"), "float", tmp_path / "out")
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    ids = torch.arange(20, 52)[None]
    torch.testing.assert_close(merged(input_ids=ids).logits, adapted(input_ids=ids).logits, rtol=0, atol=1e-3)
    assert merged.state_dict().keys() == ModelSource(base).structure.shapes.keys()


def test_a_quantized_model_keeps_the_head_that_the_adapter_trained(bases, run, tmp_path):
    adapted = adapt(bases["tied"], lora(modules_to_save=["lm_head"]), tmp_path / "adapter")
    finished = run("quantize", f"model={tmp_path / 'adapter'}", "quant.scheme=w8a16", "quant.init=rtn")
    assert "head untied" in finished.report.plan.decisions["model"]
    found = logits(AutoModelForCausalLM.from_pretrained(finished.model))
    torch.testing.assert_close(found, logits(adapted), rtol=0, atol=0.2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda key: key.replace(".model.layers", ".model.language_model.layers"),
            "8 of its.*language_model",
        ),
        (lambda key: key.replace("layers.1.mlp", "layers.2.mlp"), "2 of its tensors have no place.*layers.2"),
        (lambda key: None if "layers.1.mlp" in key else key, "lacks 2 of its tensors.*layers.1.mlp"),
    ],
)
def test_an_adapter_whose_keys_miss_the_model_is_refused_by_the_plan(bases, run, tmp_path, change, message):
    adapt(bases["tied"], lora(), tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({change(key): x.clone() for key, x in load_file(file).items() if change(key)}, file)
    with pytest.raises(hwqat.UserError, match=message):
        run("quantize", f"model={file.parent}", dry_run=True)


@pytest.mark.parametrize(
    ("config", "vocabulary", "message"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), None, "PROMPT_TUNING"),
        (lora(task_type="CAUSAL_LM", alora_invocation_tokens=[3]), None, "aLoRA"),
        (lora(layer_replication=[(0, 2), (1, 2)]), None, "layer_replication"),
        (lora(init_lora_weights="pissa_niter_1"), None, "cannot be repeated"),
        (lora(trainable_token_indices=[321]), 322, "lacks their rows"),
    ],
)
def test_what_no_weights_can_hold_is_refused(bases, tmp_path, config, vocabulary, message):
    adapt(bases["tied"], config, tmp_path / "adapter", vocabulary, save_embedding_layers=False)
    with pytest.raises(hwqat.UserError, match=message):
        hwqat.export(str(tmp_path / "adapter"), "float", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_adapter_for_a_bitsandbytes_model_takes_the_float_one_as_its_base(bases, run, tmp_path):
    adapt(bases["tied"], lora(), adapter := tmp_path / "adapter")
    expected = run("eval", f"model={adapter}").report.quality.result.perplexity
    named = Path(make_model(tmp_path / "bnb"))
    edit(named / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    edit(adapter / "adapter_config.json", base_model_name_or_path=str(named))
    with pytest.raises(hwqat.UserError, match=r"(?s)bitsandbytes.*base=MODEL"):
        run("eval", f"model={adapter}")
    assert (
        run("eval", f"model={adapter}", f"base={bases['tied']}").report.quality.result.perplexity == expected
    )
    with pytest.raises(hwqat.UserError, match="base is for a model that is an adapter"):
        ModelSource(bases["tied"], base=bases["untied"])
