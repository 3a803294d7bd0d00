"""The judge refuses a file whose tensors are right, and which does not behave as its source."""

import shutil
from unittest import mock

import pytest
import torch

import hwqat
from e2e.editing import edit
from e2e.in_runtimes import needs, quantized
from e2e.test_llama_cpp import lively_model
from e2e.tokenizer_kinds import with_tokenizer
from hwqat.targets.gguf import tensors, vocabulary
from hwqat.targets.gguf.file import GgufFile
from hwqat.targets.mlx.folder import MlxFolder
from hwqat.testing import make_model

in_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 200, "attn_logit_softcapping": 5.0}
MODELS = {"llama": {}, "qwen2": {"rope_parameters": YARN}, "gemma2": GEMMA | {"final_logit_softcapping": 4.0}}
MODELS["mixtral"] = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    made = {name: lively_model(folder / name, name, **changes) for name, changes in MODELS.items()}
    made["untrained"] = make_model(folder / "untrained")
    made["bf16"] = make_model(folder / "bf16", dtype=torch.bfloat16, initializer_range=0.2)
    return made | {"q4_0": quantized(made["llama"], folder / "q4_0", scheme="q4_0")}


@in_llama_cpp
@pytest.mark.parametrize(
    ("name", "key", "factor"),
    [
        *((name, "rope.freq_base", 0.1) for name in ("untrained", "bf16", "q4_0")),
        ("llama", "rope.freq_base", 0.9),
        ("llama", "attention.layer_norm_rms_epsilon", 1e4),
        ("llama", "context_length", 0.5),
        ("qwen2", "rope.scaling.factor", 0.5),
        ("qwen2", "rope.scaling.original_context_length", 4),
        ("gemma2", "attention.sliding_window", 2),  # which only far positions show
        ("gemma2", "attn_logit_softcapping", 2),
        ("gemma2", "final_logit_softcapping", 1.2),
        ("mixtral", "expert_used_count", 0.5),
    ],
)
def test_each_spoilt_setting_is_caught_by_running_the_file(sources, tmp_path, monkeypatch, name, key, factor):
    def spoilt(path, architecture, kind, settings):
        return start(path, architecture, kind, settings | {key: type(settings[key])(settings[key] * factor)})

    start = tensors.start
    hwqat.export(sources[name], "gguf", tmp_path / "sound.gguf")
    monkeypatch.setattr(tensors, "start", spoilt)
    with pytest.raises(hwqat.RunError, match=r"computes another model|exceeds the available context"):
        hwqat.export(sources[name], "gguf", tmp_path / "spoilt.gguf")
    assert not (tmp_path / "spoilt.gguf").exists()


@in_llama_cpp
def test_a_file_that_splits_digits_otherwise_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(vocabulary.SPLITTERS, ("digits", "words"), "gpt-2")
    with pytest.raises(hwqat.RunError, match="splits a prompt into other tokens"):
        hwqat.export(with_tokenizer(tmp_path / "source", "digits")[0], "gguf", tmp_path / "m.gguf")


@in_llama_cpp
def test_a_file_whose_answers_do_not_stop_is_refused(tmp_path, monkeypatch):
    folder, _ = with_tokenizer(tmp_path / "source", "digits")
    edit(folder / "generation_config.json", eos_token_id=[2, 3])
    monkeypatch.setattr(vocabulary, "STOP_ROLES", ("eos",))
    with pytest.raises(hwqat.RunError, match=r"does not end an answer at <\|im_start\|>"):
        hwqat.export(folder, "gguf", tmp_path / "m.gguf")


@in_llama_cpp
def test_llama_cpps_variables_do_not_reach_the_judge(assets, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LLAMA_ARG_ROPE_FREQ_BASE", "10")
    monkeypatch.setenv("LLAMA_API_KEY", "mine")
    hwqat.export(assets.model, "gguf", tmp_path / "m.gguf")
    assert "llama.cpp ran it" in capsys.readouterr().err


@pytest.mark.parametrize(
    "key", ["llama.rope.freq_base", "general.sampling.temp", "tokenizer.ggml.eos_token_id"]
)
def test_without_llama_cpp_the_files_settings_are_still_read_back(assets, tmp_path, monkeypatch, key):
    def spoilt(writer):
        writer.kv_data[0][key].value += 1
        finish(writer)

    finish = tensors.finish
    monkeypatch.setattr(tensors, "finish", spoilt)
    monkeypatch.setattr(GgufFile, "missing_runtime", lambda _: "Not installed.")
    with pytest.raises(hwqat.RunError, match=f"{key} differs"):
        hwqat.export(assets.model, "gguf", tmp_path / "m.gguf")


@needs("mlx", "mlx-lm")
def test_mlx_is_judged_alike(sources, tmp_path):
    def spoilt(self, assignment):
        rope = {"rope_type": "default", "rope_theta": 9000.0}
        return entries(self, assignment) | {"rope_theta": 9000.0, "rope_parameters": rope}

    entries = MlxFolder.config_entries
    with (
        mock.patch.object(MlxFolder, "config_entries", spoilt),
        pytest.raises(hwqat.RunError, match="another model"),
    ):
        hwqat.export(sources["llama"], "mlx", tmp_path / "out")
