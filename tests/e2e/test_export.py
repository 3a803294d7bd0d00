"""`hwqat export` as a command: what it refuses, what it leaves alone and what it says."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from transformers import AutoTokenizer

from hwqat.cli.main import main
from hwqat.targets import exporting, target, torchao_folder
from hwqat.targets.gguf import tensors as gguf_tensors
from hwqat.targets.gguf.architecture import Architecture
from hwqat.targets.safetensors_files import WeightFiles
from hwqat.testing import TEMPLATE, make_model


def export(model, kind, output, *flags):
    return CliRunner().invoke(main, ["export", str(model), "--format", kind, "--output", str(output), *flags])


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.float32, "F32"), (torch.bfloat16, "BF16"), (torch.float16, "F16")]
)
def test_a_float_model_keeps_its_dtype_tokenizer_and_chat_template(tmp_path, dtype, kind):
    source = make_model(tmp_path / "source", dtype=dtype, eos_token_id=[1, 0])
    assert export(source, "gguf", tmp_path / "new/m.gguf").exit_code == 0
    reader = gguf.GGUFReader(tmp_path / "new/m.gguf")
    assert {(len(t.shape), t.tensor_type.name) for t in reader.tensors} == {(1, "F32"), (2, kind)}
    assert reader.fields["tokenizer.chat_template"].contents() == TEMPLATE
    assert [reader.fields[f"tokenizer.ggml.{end}_token_id"].contents() for end in ("eos", "eot")] == [1, 0]

    assert export(source, "float", tmp_path / "float").exit_code == 0
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (source, tmp_path / "float"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "float").chat_template == TEMPLATE


def test_a_stop_token_that_gguf_has_no_place_for_is_named(tmp_path):
    source = make_model(tmp_path / "source", eos_token_id=[1, 0, 37, 38, 39, 40, 41])
    token = AutoTokenizer.from_pretrained(source).convert_ids_to_tokens(41)
    assert f"stop at {token} too" in export(source, "gguf", tmp_path / "m.gguf").output


def test_a_layer_left_in_float_takes_no_more_room_than_it_had(run, tmp_path):
    source = make_model(tmp_path / "source", dtype=torch.bfloat16)
    made = run("quantize", f"model={source}", "quant.scheme=q4_0", "quant.init=rtn", "quant.skip=v_proj")
    assert export(made.folder, "gguf", tmp_path / "m.gguf").exit_code == 0
    sizes = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    assert sizes["blk.0.attn_v.weight"] == 32 * 64 * 2


def test_an_adapter_is_merged_into_its_float_base(run, tmp_path):
    made = run("lora", "optimizer.lr=1e-2")
    assert export(made.folder / "adapter", "float", tmp_path / "float").exit_code == 0
    torch.testing.assert_close(load_file(tmp_path / "float/model.safetensors"), made.weights)


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [
        ("quant.positive_scales=true", "model qualifies"),
        (
            "quant.positive_scales=false",
            "not all positive bf16 numbers. Make it with quant.positive_scales=true",
        ),
        ("quant.positive_scales=true quant.group_size=16", "no multiple of 32"),
        ("quant.positive_scales=true quant.symmetric=false", "has w4a8-asym layers"),
    ],
)
def test_the_torchao_export_says_whether_xnnpack_takes_the_model(run, tmp_path, settings, verdict):
    made = run("qat", "objective=labels", "train.save_every=0", *settings.split())
    assert verdict in export(made.model, "torchao", tmp_path / "ao").stdout
    scales = load_file(tmp_path / "ao/model.safetensors")["model.layers.0.mlp.up_proj._weight_scale"]
    assert bool((scales > 0).all() and (scales.bfloat16() == scales).all()) == ("=true" in settings)


def test_a_scheme_that_gguf_cannot_hold_is_refused_with_the_way_out(run, tmp_path):
    made = run("quantize", "quant.scheme=fp8", "quant.init=rtn", "data.eval=null")
    result = export(made.model, "gguf", tmp_path / "m.gguf")
    assert result.exit_code == 2
    assert "cannot hold the codes of fp8" in result.stderr
    assert "target=llama.cpp" in result.stderr
    assert list(tmp_path.iterdir()) == [made.folder]


def test_one_such_layer_is_named(run, tmp_path):
    made = run("quantize", "quant.scheme=q4_0", "quant.init=rtn", "quant.layers=layers.1.*.v_proj=fp8")
    assert (
        "q8_0 or float for model.layers.1.self_attn.v_proj"
        in export(made.model, "gguf", tmp_path / "m").stderr
    )


@pytest.mark.parametrize(
    ("kind", "family", "changes", "message"),
    [
        ("torchao", "llama", {}, "is a float model"),
        ("gguf", "opt", {}, "not opt"),
        ("gguf", "llama", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("gguf", "llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type=dynamic"),
        ("gguf", "gemma2", {"head_dim": 16}, "query_pre_attn_scalar=256"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_read(
    tmp_path, monkeypatch, kind, family, changes, message
):
    source = make_model(tmp_path / "source", family, **changes)
    monkeypatch.delattr(exporting, "read_weights")
    result = export(source, kind, tmp_path / "out")
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_tokenizer_that_llama_cpp_would_run_otherwise_is_refused(tmp_path):
    path = Path(make_model(tmp_path / "source"), "tokenizer.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pre_tokenizer": {"type": "Whitespace"}}))
    assert "Whitespace" in export(path.parent, "gguf", tmp_path / "m.gguf").stderr


@pytest.mark.parametrize("kind", ["gguf", "float"])
def test_only_overwrite_replaces_an_export(assets, tmp_path, kind):
    assert export(assets.teacher, kind, tmp_path / "out").exit_code == 0
    before = files(tmp_path)
    refused = export(assets.model, kind, tmp_path / "out")
    assert (refused.exit_code, files(tmp_path)) == (2, before)
    assert "--overwrite" in refused.stderr
    assert export(assets.model, kind, tmp_path / "out", "--overwrite").exit_code == 0
    assert files(tmp_path).keys() == before.keys()
    assert files(tmp_path) != before


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        ("float", "run/model"),
        ("float", "run"),
        ("float", "link"),
        ("float", "papers"),
        ("float", "papers/thesis.txt"),
        ("gguf", "papers"),
        ("gguf", "papers/thesis.txt/m.gguf"),
        ("gguf", "run/model/model.safetensors"),
    ],
)
def test_overwrite_harms_neither_the_source_nor_a_foreign_folder(assets, tmp_path, kind, output):
    shutil.copytree(assets.model, tmp_path / "run/model")
    (tmp_path / "link").symlink_to(tmp_path / "run/model")
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/thesis.txt").write_text("the only copy")
    before = files(tmp_path)
    assert export(tmp_path / "run", kind, tmp_path / output, "--overwrite").exit_code == 2
    assert files(tmp_path) == before


@pytest.mark.parametrize("kind", ["gguf", "torchao", "float"])
def test_an_export_that_reads_back_otherwise_fails_and_leaves_the_old_one(
    assets, tmp_path, monkeypatch, kind
):
    source = assets.model if kind == "gguf" else assets.quantized
    export(source, kind, tmp_path / "out")
    before, add, save, encode = (
        files(tmp_path),
        WeightFiles.add,
        torchao_folder.save_file,
        gguf_tensors._encode,
    )

    def flipped(tensors):
        return {key: tensor.flip(-1) if "up_proj" in key else tensor for key, tensor in tensors.items()}

    monkeypatch.setattr(WeightFiles, "add", lambda self, tensors: add(self, flipped(tensors)))
    monkeypatch.setattr(torchao_folder, "save_file", lambda tensors, *rest: save(flipped(tensors), *rest))
    monkeypatch.setattr(gguf_tensors, "_encode", lambda *args: (encode(*args)[0] // 2, encode(*args)[1]))
    result = export(source, kind, tmp_path / "out", "--overwrite")
    assert (result.exit_code, files(tmp_path)) == (1, before)
    assert "does not read back" in result.stderr


def test_a_scheme_that_torchao_stores_and_cannot_run_is_refused(run, tmp_path):
    made = run("quantize", "quant.init=rtn", "quant.group_size=32", "data.eval=null")
    assert "quant.group_size=null" in export(made.model, "torchao", tmp_path / "ao").stderr


def test_an_export_that_its_runtime_cannot_run_is_not_kept(run, tmp_path, monkeypatch):
    made = run("quantize", "quant.init=rtn", "quant.group_size=32", "data.eval=null")
    monkeypatch.setattr(torchao_folder, "_remedy", lambda scheme: None)
    result = export(made.model, "torchao", tmp_path / "ao")
    assert (result.exit_code, (tmp_path / "ao").exists()) == (1, False)
    assert "does not run" in result.stderr


@pytest.mark.parametrize("kind", ["float", "gguf"])
def test_an_export_that_its_runtime_runs_otherwise_is_not_kept(assets, tmp_path, monkeypatch, kind):
    if kind == "gguf" and not shutil.which("llama-perplexity"):
        pytest.skip("llama.cpp is not on the PATH")
    assert " ran it" in export(assets.model, kind, tmp_path / "right").stdout
    wrong = {"rope_parameters": {"rope_type": "default", "rope_theta": 2.0}}
    monkeypatch.setattr(target, "model_config", lambda entries, *_: entries | wrong)
    monkeypatch.setattr(Architecture, "rope", wrong["rope_parameters"])
    result = export(assets.model, kind, tmp_path / "wrong")
    assert (result.exit_code, (tmp_path / "wrong").exists()) == (1, False)
    assert "computes another model" in result.stderr


def test_without_its_runtime_an_export_says_that_it_was_not_run(assets, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "It has not been run" in export(assets.model, "gguf", tmp_path / "m.gguf").stdout


def test_a_full_disk_is_status_1_before_the_weights_are_read(assets, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    result = export(assets.model, "float", tmp_path / "out")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "disk is too full" in result.stderr


@pytest.mark.parametrize(
    ("family", "rope", "expected"),
    [
        ("llama", {"rope_theta": 5e5}, {"rope_theta": 5e5, "rope_scaling": None}),
        (
            "qwen2",
            {"rope_theta": 1e6, "rope_type": "linear", "factor": 2.0},
            {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        ),
        (
            "gpt_neox",
            {"rope_theta": 7e3, "partial_rotary_factor": 0.5},
            {"rotary_emb_base": 7e3, "rotary_pct": 0.5},
        ),
        (
            "gemma3_text",
            {"full_attention": {"rope_theta": 2e6}, "sliding_attention": {"rope_theta": 3e4}},
            {"rope_theta": 2e6, "rope_local_base_freq": 3e4},
        ),
    ],
)
def test_readers_of_transformers_4_find_the_settings_under_their_old_names(tmp_path, family, rope, expected):
    source = make_model(tmp_path / "source", family, rope_parameters=rope, head_dim=16, num_hidden_layers=6)
    assert export(source, "float", tmp_path / "out").exit_code == 0
    config, tokenizer = (
        json.loads((tmp_path / "out" / name).read_text()) for name in ("config.json", "tokenizer_config.json")
    )
    assert {key: config[key] for key in expected} == expected
    assert config["torch_dtype"] == "float32"
    assert tokenizer["tokenizer_class"] != "TokenizersBackend"
    assert not isinstance(tokenizer.get("extra_special_tokens"), list)
