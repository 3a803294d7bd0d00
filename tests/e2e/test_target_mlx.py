"""`target=mlx`: MLX's grid from training to the folder, with mlx-lm as the judge."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hwqat
from e2e.gguf_families import MODELS, QWEN35, SECTIONS, enliven
from e2e.in_runtimes import needs, quantized
from hwqat.config.schema import Quantization
from hwqat.models.weights import Weights
from hwqat.sources.source import ModelSource
from hwqat.targets import own_process, safetensors_files
from hwqat.targets.assigning import assign
from hwqat.targets.mlx import runtime
from hwqat.targets.mlx.families import FAMILIES, WRAPPERS
from hwqat.targets.mlx.folder import MlxFolder
from hwqat.targets.mlx.packing import pack, unpack
from hwqat.targets.probe import Probe
from hwqat.targets.saving import read_weights
from hwqat.testing import make_model
from shortcuts import load_for_inference

needs_mlx = needs("mlx", "mlx-lm")
SHORT = (
    "target=mlx",
    "objective=labels",
    "train.steps=2",
    "train.save_every=0",
    "quant.calibration_tokens=256",
)
IDS = torch.randint(2, 320, (48,), generator=torch.Generator().manual_seed(0))
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 32}
OLD_CONTEXT = {"rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn"} | OLD_CONTEXT
SETTINGS = {
    "llama": {
        "rope_parameters": OLD_CONTEXT | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4},
        "tie_word_embeddings": False,
        "attention_bias": True,
    },
    "mistral": {"head_dim": 32, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e3}},
    "ministral3": {"head_dim": 32, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
    "mixtral": {"num_local_experts": 4},
    "smollm3": {"no_rope_layer_interval": 2},
    "qwen2": {"rope_parameters": YARN},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64, "tie_word_embeddings": False},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
    "gemma3_text": SLIDING,
    "gemma4_text": SLIDING
    | {"num_hidden_layers": 2, "num_kv_shared_layers": 0}
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 320},
    "phi3": {"partial_rotary_factor": 0.5},
    "granite": {"logits_scaling": 2.0, "residual_multiplier": 0.5},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
UNTIED = {"tie_word_embeddings": False}
IN_WRAPPERS = {
    "gemma3": SLIDING,
    "gemma4": MODELS["gemma4_text experts"],
    "mistral3": SETTINGS["ministral3"] | {"model_type": "ministral3"},
    "qwen3_vl": {"head_dim": 32, "rope_parameters": SECTIONS},
    "qwen3_vl_moe": {"head_dim": 32, "rope_parameters": SECTIONS},
    "qwen3_5": QWEN35,
    "qwen3_5_moe": MODELS["qwen3_5_moe_text"],
}
NEWER = {
    "gpt_oss": MODELS["gpt_oss"] | UNTIED,
    "lfm2_moe": MODELS["lfm2_moe"],
    "nemotron_h": MODELS["nemotron_h experts"] | UNTIED,
    "granitemoehybrid": MODELS["granitemoehybrid"] | {"mamba_n_groups": 1},
    "granitemoehybrid dense": MODELS["granitemoehybrid dense"] | {"mamba_n_groups": 1},
    **{name: {"text_config": IN_WRAPPERS.get(name, {})} for name in WRAPPERS},
    "qwen3_vl_moe": {"text_config": IN_WRAPPERS["qwen3_vl_moe"]} | UNTIED,
}


@pytest.fixture
def without_mlx(monkeypatch):
    monkeypatch.setattr(own_process, "not_installed", list)


def assert_agrees(folder, model, tolerance=1e-3):
    ours = model(IDS[None]).logits[0].detach()
    theirs = torch.from_numpy(
        own_process.call(runtime.predict, folder, IDS.tolist(), list(range(len(IDS))), "", False)[0]
    )
    assert (ours - theirs).norm() < tolerance * ours.norm()


@given(st.sampled_from([2, 3, 4, 5, 6, 8]), st.integers(1, 3), st.randoms())
def test_a_row_is_one_stream_of_bits_lowest_first(bits, groups, chance):
    rows = [[chance.randrange(2**bits) for _ in range(32 * groups)] for _ in range(2)]
    codes = torch.tensor(rows, dtype=torch.uint8)
    words = pack(codes, bits)
    for row, packed in zip(rows, words, strict=True):
        stream = int.from_bytes(packed.numpy().tobytes(), "little")
        assert stream == sum(code << bits * place for place, code in enumerate(row))
    assert words.dtype == torch.uint32
    assert unpack(words, bits).equal(codes)


def test_a_run_needs_no_mlx_and_its_model_opens_like_any_other(run, without_mlx, tmp_path):
    made = run("qat", *SHORT, "quant.layers=down_proj=mlx8", "quant.skip=layers.0.self_attn.o_proj")
    assert made.report.plan.decisions["scheme"].startswith("mlx4, group 64; ")
    assert made.report.target.checked_by is None
    assert any("hwqat[mlx]" in note for note in made.report.plan.notes)
    stated = json.loads((made.folder / "mlx/config.json").read_text())["quantization"]
    assert (stated["bits"], stated["model.layers.1.mlp.down_proj"]["bits"]) == (4, 8)
    assert "model.layers.0.self_attn.o_proj.scales" not in made.weights
    result = made.report.quality.result
    assert result.bytes < made.report.quality.float.bytes / 4
    measured = run("eval", f"model={made.model}").report.quality.result
    assert (measured.bytes, measured.perplexity) == (result.bytes, pytest.approx(result.perplexity, rel=1e-4))
    assert run("quantize", f"model={made.model}", "quant.init=rtn").report.quality.result.kl < 0.1
    hwqat.export(made.model, "float", tmp_path / "float")
    expanded = AutoModelForCausalLM.from_pretrained(tmp_path / "float")(IDS[None]).logits
    packed = load_for_inference(made.model, native=False).module(IDS[None]).logits
    torch.testing.assert_close(expanded, packed, atol=1e-4, rtol=0)
    with pytest.raises(RuntimeError, match="mismatched"):
        AutoModelForCausalLM.from_pretrained(made.model)


@pytest.mark.parametrize(
    "settings",
    [
        {"scheme": "w4a8", "embedding": "int8"},
        {"scheme": "w3a16", "group_size": 64, "layers": ["up_proj=w6a16"]},
        {"scheme": "q8_0"},
        {"scheme": "q5_1"},
    ],
    ids=lambda settings: settings["scheme"],
)
def test_a_repack_keeps_every_weight_exactly(without_mlx, tmp_path, capsys, settings):
    model = quantized(make_model(tmp_path / "source", dtype=torch.bfloat16), tmp_path / "model", **settings)
    hwqat.export(model, "mlx", tmp_path / "mlx")
    before, after = (read_weights(ModelSource(str(folder))) for folder in (model, tmp_path / "mlx"))
    for key in before.spec.structure.keys:
        assert before.floats(key, torch.float32).float().equal(after.floats(key, torch.float32).float())
    assert ("rounds activations otherwise" in capsys.readouterr().err) == (settings["scheme"] == "w4a8")


def test_a_model_in_several_files_reads_back_and_a_lost_tensor_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_files, "FILE_BYTES", 1)
    source = make_model(tmp_path / "source", "mixtral", num_local_experts=4)
    model = quantized(source, tmp_path / "model", scheme="mlx3")
    file = model / "model-00003-of-00004.safetensors"
    tensors = load_file(file)
    assert tensors.pop("model.layers.1.block_sparse_moe.switch_mlp.up_proj.biases").shape == (4, 128, 1)
    save_file(tensors, file)
    with pytest.raises(hwqat.UserError, match=r"lacks 1 of its weights .*up_proj.biases"):
        read_weights(ModelSource(str(model)))


@pytest.mark.parametrize(
    ("family", "changes", "setting", "message"),
    [
        ("llama", {}, "quant.scheme=w4a8", r"cannot run w4a8.* It runs w4a16, .*mlx2, .*mlx8"),
        ("llama", {}, "quant.group_size=16", "takes groups of 32, 64, 128"),
        ("llama", {"hidden_size": 96}, "quant.scheme=mlx4", "Use 32, or leave"),
        ("llama", {"hidden_act": "relu"}, "quant.scheme=mlx4", "does not take hidden_act=relu"),
        ("qwen3_moe", EXPERTS | {"rope_parameters": YARN}, "quant.scheme=w4a16", "take rope_type=yarn"),
        ("gemma2", {"tie_word_embeddings": False}, "quant.scheme=mlx4", "tie_word_embeddings=False"),
        ("gpt2", {}, "target=transformers quant.scheme=mlx4", "not gpt2"),
    ],
)
def test_what_mlx_lm_cannot_run_is_refused_in_the_plan(run, tmp_path, family, changes, setting, message):
    source = make_model(tmp_path / "source", family, **changes)
    with pytest.raises(hwqat.UserError, match=message):
        run("qat", f"model={source}", *SHORT, *setting.split(), dry_run=True)


@pytest.mark.parametrize("settings", [{"scheme": "iq4_nl"}, {"scheme": "w4a16", "group_size": 16}])
def test_codes_that_mlx_cannot_hold_are_not_rounded_again(assets, tmp_path, settings):
    with pytest.raises(hwqat.UserError, match=f"cannot hold {settings['scheme']}"):
        hwqat.export(quantized(assets.model, tmp_path / "model", **settings), "mlx", tmp_path / "mlx")


def test_a_sliding_window_that_mlx_lm_lacks_is_noted(without_mlx, tmp_path, capsys):
    hwqat.export(make_model(tmp_path / "source", "mistral", sliding_window=128), "mlx", tmp_path / "mlx")
    assert "differs past 128 tokens" in capsys.readouterr().err


@needs_mlx
@pytest.mark.parametrize("scheme", [*MlxFolder.schemes, "w5a16"])
def test_mlx_lm_computes_the_trained_models_logits(run, trained, scheme):
    made = run("qat", *SHORT, f"quant.scheme={scheme}")
    assert made.report.target.checked_by.startswith("mlx-lm 0.")
    assert_agrees(made.folder / "mlx", trained())
    if scheme in MlxFolder.schemes:
        assert_agrees(made.model, trained())


@needs_mlx
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in NEWER])
def test_mlx_lm_computes_each_family_in_float_and_quantized(tmp_path, family):
    source = make_model(tmp_path / "source", family, **SETTINGS.get(family, {}))
    hwqat.export(source, "mlx", tmp_path / "float")
    assert_agrees(tmp_path / "float", AutoModelForCausalLM.from_pretrained(source))
    layers = ["w2=mlx5" if family == "lfm2" else "down_proj=mlx5"]
    model = quantized(source, tmp_path / "model", scheme="mlx4", layers=layers)
    assert_agrees(model, load_for_inference(model, native=False).module)


@needs_mlx
@pytest.mark.parametrize("name", NEWER)
def test_mlx_lm_computes_each_hybrid_and_wrapper(tmp_path, name):
    source = ModelSource(enliven(make_model(tmp_path / "source", name.split()[0], **NEWER[name])))
    model, target = source.load_with_transformers(), MlxFolder(source, source.tokenizer)
    for assignment in None, assign(source, Quantization(scheme="mlx4", group_size=32)):
        (folder := tmp_path / str(bool(assignment))).mkdir()
        target.check(assignment)
        target.write(weights := Weights.of(model, source, assignment), folder)
        assert target.differences(weights, folder) == []
        assert_agrees(folder, partial(weights.assemble(torch.float32), use_cache=False))


@needs_mlx
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("settings", "line"),
    [
        (None, "at a KL of"),
        ({"scheme": "w4a8"}, "It rounds activations otherwise than the source does, and the KL"),
        ({"scheme": "w4a16", "symmetric": False}, "It rounds some scales otherwise"),
        ({"scheme": "q4_0"}, "at a KL of"),
    ],
)
def test_a_bf16_model_is_exported_and_run(tmp_path, capsys, family, settings, line):
    model = make_model(tmp_path / "source", family, torch.bfloat16, **SETTINGS[family])
    model = quantized(model, tmp_path / "model", **settings) if settings else model
    hwqat.export(model, "mlx", tmp_path / "mlx")
    assert line in capsys.readouterr().err


@needs("mlx", "mlx-lm", shares_a_process=False)
def test_mlx_lms_own_error_comes_back_from_its_process(assets):
    with pytest.raises(hwqat.RunError, match="parameters not in model"):
        MlxFolder(ModelSource(assets.quantized)).run(Path(assets.quantized), Probe([], "", [], IDS, [0], []))
