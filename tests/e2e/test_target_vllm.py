"""`target=vllm`: folders that vLLM's own selector takes, and that the libraries it pins open."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import hwqat
from e2e.in_runtimes import needs, quantized
from hwqat.config.schema import Quantization
from hwqat.sources.source import ModelSource
from hwqat.targets import own_process
from hwqat.targets.assigning import assign
from hwqat.targets.saving import read_weights
from hwqat.targets.vllm import selector
from hwqat.targets.vllm.files import VllmFiles
from hwqat.targets.vllm.folder import VllmFolder
from hwqat.targets.vllm.kernels import describe
from hwqat.testing import make_model
from shortcuts import load_for_inference

needs_vllm = needs(*selector.PACKAGES)
PINS = os.environ.get("HWQAT_VLLM_PINS")  # the folder that holds runtimes/vllm-pins.txt
SHORT = "target=vllm", "quant.scheme=w4a16", "quant.init=rtn", "data.eval=null"
QKV = ["q_proj=w8a16", "k_proj=w8a16", "v_proj=w8a16"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
WNA16 = {"CompressedTensorsWNA16"}
OFFERED = {
    "w2a16": WNA16,
    "w4a16": WNA16,
    "w8a16": WNA16,
    "w8a8": {"CompressedTensorsW8A8Int8"},
    "fp8": {"CompressedTensorsW8A8Fp8", "CompressedTensorsW8A16Fp8"},
    "nvfp4": {"CompressedTensorsW4A4Fp4"},
    "nvfp4-w4a4": {"CompressedTensorsW4A4Fp4"},
    "mxfp4-w4a4": {"CompressedTensorsW4A4Mxfp4"},
}
MODELS = {
    "default": ("llama", {}, {"scheme": "w4a8", "embedding": "int8"}),
    "head": ("llama", {"tie_word_embeddings": False}, {"scheme": "w4a16", "embedding": "int4"}),
    "mixed": ("qwen3", {}, {"scheme": "w4a16", "layers": QKV, "skip": ["gate_proj", "up_proj"]}),
    "asymmetric": ("llama", {}, {"scheme": "w4a16", "symmetric": False}),
    "widened": ("llama", {}, {"scheme": "w3a16", "layers": ["down_proj=w6a16"]}),
    "ggml": ("llama", {}, {"scheme": "q5_0"}),
    "mxfp4": ("llama", {}, {"scheme": "mxfp4"}),
    "mixtral": ("mixtral", {"num_local_experts": 4}, {"scheme": "w4a8"}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"hidden_size": 128}, {"scheme": "w8a8"}),
    **{name: (name, {}, {"scheme": "w4a16"}) for name in ("qwen3_5_moe", "nemotron_h")},
}


@pytest.fixture
def without_vllm(monkeypatch):
    monkeypatch.setattr(own_process, "not_installed", list)


def exported(folder, family, changes, settings):
    source = make_model(folder / "source", family, torch.bfloat16, **changes)
    hwqat.export(quantized(source, folder / "model", **settings), "vllm", folder / "vllm")
    return folder / "model", folder / "vllm"


def stated(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def picked(folder):
    source = ModelSource(str(folder))
    choices = own_process.call(selector.ask, folder, VllmFiles(source).layers(source.assignment), False)
    describe(choices)
    return {one.method for by_gpu in choices.values() for one in by_gpu.values()}


def test_a_run_needs_no_vllm_and_says_how_to_check(run, assets, without_vllm):
    made = run("qat", "target=vllm", "objective=labels", "train.steps=1", "quant.init=rtn")
    assert made.report.plan.decisions["scheme"].startswith("w4a16")
    assert (made.report.target.path, made.report.target.checked_by) == (str(made.folder / "vllm"), None)
    assert any("hwqat[vllm]" in note for note in made.report.plan.notes)
    assert set(VllmFolder(ModelSource(assets.model)).trained_names()) == {*OFFERED, "fp8-block"}


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("default", "rounds activations otherwise"),
        ("head", "as 16-bit floats"),
        ("widened", "each takes 8 bits"),
        ("ggml", "rounds some scales otherwise"),
    ],
)
def test_an_export_keeps_the_codes_and_says_what_changes(without_vllm, tmp_path, capsys, name, line):
    model, folder = exported(tmp_path, *MODELS[name])
    assert line in capsys.readouterr().err
    before, after = (read_weights(ModelSource(str(one))) for one in (model, folder))
    for key in after.assignment.schemes:
        assert before.load(key).codes.equal(after.load(key).codes)
    key, tensors = "model.embed_tokens.weight", load_file(folder / "model.safetensors")
    torch.testing.assert_close(tensors[key], before.floats(key, torch.bfloat16), rtol=2**-7, atol=0)
    assert ("lm_head.weight_packed" in tensors) == (name == "head")
    for group in stated(folder)["config_groups"].values():
        assert (group["format"], group.get("input_activations")) == ("pack-quantized", None)


def test_routers_are_ignored_under_both_their_names(without_vllm, tmp_path):
    ignored = stated(exported(tmp_path, *MODELS["mixtral"])[1])["ignore"]
    assert {"model.layers.1.mlp.gate", "model.layers.1.block_sparse_moe.gate"} <= set(ignored)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("quant.scheme=w4a8", r"cannot run w4a8.* It runs w4a16, "),
        ("quant.scheme=w5a16", "cannot run w5a16"),
        ("quant.scheme=mxfp4", "cannot run mxfp4"),
        ("quant.group_size=16", "cannot run w4a16, group 16"),
        ("quant.scheme=w8a8 quant.group_size=32", "cannot run w8a8, group 32"),
        ("quant.layers=v_proj=w8a16", "v_proj is w8a16 and .*q_proj is w4a16.* as one layer"),
        ("quant.skip=layers.1.mlp.up_proj", "up_proj is float"),
    ],
)
def test_what_vllm_cannot_run_is_refused_in_the_plan(run, setting, message):
    with pytest.raises(hwqat.UserError, match=message):
        run("quantize", *SHORT, *setting.split(), dry_run=True)


@pytest.mark.parametrize(
    ("family", "scheme", "message"), [("llama", "mlx4", "cannot hold mlx4"), ("gpt2", "w4a16", "transposed")]
)
def test_what_vllm_cannot_hold_is_not_exported(tmp_path, family, scheme, message):
    with pytest.raises(hwqat.UserError, match=message):
        exported(tmp_path, family, {}, {"scheme": scheme})


@needs_vllm
@pytest.mark.parametrize("scheme", OFFERED)
def test_the_selector_takes_each_scheme_that_a_run_may_have(run, scheme):
    made = run("quantize", *SHORT, f"quant.scheme={scheme}")
    assert "selector" in made.report.target.checked_by
    assert picked(made.folder / "vllm") == OFFERED[scheme]


@needs_vllm
@pytest.mark.parametrize("name", MODELS)
def test_the_selector_takes_every_layer_of_an_export(tmp_path, capsys, name):
    exported(tmp_path, *MODELS[name])
    assert "selector (no kernel ran) takes it" in capsys.readouterr().err


@needs_vllm
def test_a_tower_stays_in_float_under_the_names_that_vllm_gives_it(tmp_path):
    folder = exported(tmp_path, "gemma3", {}, {"scheme": "w4a16"})[1]
    layer = selector.Layer(
        "vision_tower.vision_model.encoder.layers.0.self_attn.qkv_proj", "LinearBase", None
    )
    assert own_process.call(selector.ask, folder, [layer], False) == {}
    assert (folder / "preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3_5", {"layers": ["in_proj_z=w8a16"]}, "in_proj_z is w8a16.* as one layer"),
        ("qwen3_5", {"layers": ["visual=w8a16"]}, "its own names for a tower's layers"),
        ("gpt_oss", {}, "no float experts"),
        ("granitemoehybrid", {}, "cannot hold packed"),
    ],
)
def test_what_vllm_would_not_find_in_a_hybrid_or_a_wrapper_is_refused(tmp_path, family, settings, message):
    source = ModelSource(make_model(tmp_path, family))
    with pytest.raises(hwqat.UserError, match=message):
        VllmFolder(source).check(assign(source, Quantization(scheme="w4a16", **settings)))


@needs_vllm
def test_the_selector_refuses_what_vllm_would(assets, tmp_path):
    with pytest.raises(hwqat.UserError, match=r"no kernel for .*qkv_proj .* NotImplementedError"):
        picked(quantized(assets.model, tmp_path / "default", scheme="w4a8"))
    with pytest.raises(hwqat.RunError, match="qkv_proj"):
        picked(quantized(assets.model, tmp_path / "apart", scheme="w4a16", layers=QKV[2:]))
    with pytest.raises(hwqat.RunError, match=r"does not take .*\.gate for float"):
        picked(
            quantized(make_model(tmp_path / "moe", "qwen3_moe", **EXPERTS), tmp_path / "q", scheme="w4a16")
        )


@needs(*selector.PACKAGES, shares_a_process=False)
def test_a_float_model_is_parsed_without_importing_vllm_here(assets, tmp_path, capsys):
    hwqat.export(assets.model, "vllm", tmp_path / "vllm")
    assert "takes it" in capsys.readouterr().err
    assert "vllm" not in sys.modules


OPENING = """
import sys, torch, compressed_tensors, transformers
assert all(sys.argv[1] in one.__file__ for one in (compressed_tensors, transformers))
for folder in sys.argv[2:]:
    transformers.AutoTokenizer.from_pretrained(folder)
    (kind,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, kind).from_pretrained(folder)
    if model.config.hwqat["scheme"].endswith(("w4a4", "block")):  # bf16 would flip codes of activations
        model(torch.arange(2)[None]), torch.nn.Module.float(model)
    torch.save(model(torch.arange(32)[None]).logits.detach().float(), f"{folder}.pt")
"""


@pytest.mark.runtimes
@pytest.mark.skipif(not PINS, reason="HWQAT_VLLM_PINS is not set")
def test_the_libraries_that_vllm_pins_compute_the_same_model(without_vllm, tmp_path):
    models = MODELS | {scheme: ("llama", {}, {"scheme": scheme}) for scheme in OFFERED}
    wide = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    models["blocks"] = "llama", wide, {"scheme": "fp8-block", "kv_cache": "fp8"}
    folders = {name: exported(tmp_path / name, *model)[1] for name, model in models.items()}
    command = [sys.executable, "-c", OPENING, PINS, *folders.values()]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": PINS}, check=True)
    errors = {}
    for name, folder in folders.items():
        ours = load_for_inference(folder, native=False).module(torch.arange(32)[None]).logits
        errors[name] = float((torch.load(f"{folder}.pt") - ours).norm() / ours.norm())
    assert {name: error for name, error in errors.items() if not error < 0.1} == {}
