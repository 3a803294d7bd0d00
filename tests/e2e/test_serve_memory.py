"""`quant.serve_memory`, with llama.cpp's own count of its buffers as the judge."""

import re
import shutil
import subprocess
from tempfile import TemporaryDirectory

import pytest
import torch
from transformers import AutoModelForCausalLM

import hwqat
from hwqat.recipe import Quantization
from hwqat.sources.source import ModelSource
from hwqat.targets.gguf.server import plain_environment
from hwqat.targets.serving import ServingShape
from hwqat.targets.vllm.folder import VllmFolder
from hwqat.testing import make_model

WIDE = {"hidden_size": 128, "intermediate_size": 416, "max_position_embeddings": 8192}
GEMMA = {"num_hidden_layers": 6, "sliding_window": 64, "head_dim": 32, "query_pre_attn_scalar": 32}
MAMBA = {
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 8,
    "mamba_d_head": 32,
    "mamba_d_state": 128,
}
MAMBA |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 416}


def counted_by_llama_cpp(path, context):
    """The bytes of the buffers that llama-server allocates with its default settings."""
    with TemporaryDirectory() as folder:
        command = ["llama-server", "-m", path, "-c", str(context), "--host", f"{folder}/s.sock", "-lv", "4"]
        command += ["-fit", "off", "--no-repack"]  # or it would count some twice
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=plain_environment()) as server:
            lines = iter(server.stderr.readline, "")
            log = "".join(iter(lambda: "" if "listening" in (line := next(lines)) else line, ""))
            server.kill()
    return sum(map(float, re.findall(r"buffer size = +([\d.]+) MiB", log))) * 2**20


@pytest.mark.runtimes
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")
@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {}), ("gemma3_text", GEMMA), ("granitemoehybrid", MAMBA)]
)
def test_llama_cpps_buffers_fill_the_memory_and_never_pass_it(run, tmp_path, family, changes):
    model = make_model(tmp_path / "source", family, **WIDE | changes)
    settings = f"model={model}", "target=llama.cpp", "quant.scheme=q4_k_m", "quant.serve_context=2000"
    settings += ("quant.calibration_tokens=256",)
    with pytest.raises(hwqat.UserError, match="smallest model needs") as refusal:
        run("quantize", *settings, "quant.serve_memory=1MB")
    memory = int(1e6 * float(re.search(r"= ([\d.]+) MB", str(refusal.value))[1]) + 100_000)
    made = run("quantize", *settings, f"quant.serve_memory={memory}")
    assert 0.85 * memory <= counted_by_llama_cpp(made.folder / "model.gguf", 2000) <= memory
    assert "PARAMETER num_ctx 2000\n" in (made.folder / "Modelfile").read_text()
    assert ".gguf -c 2000\n" in (made.folder / "publish/README.md").read_text()


@pytest.mark.parametrize(
    "family", ["llama", "phi3", "gpt2", "deepseek_v3", "gemma4_text", "lfm2", "qwen3_5_text", "nemotron_h"]
)
def test_the_cache_is_counted_as_transformers_holds_it(tmp_path, family):
    model = AutoModelForCausalLM.from_pretrained(folder := make_model(tmp_path, family))
    with torch.no_grad():
        layers = model(torch.ones(1, 3, dtype=torch.long), use_cache=True).cache.layers
    shape = ServingShape.of(ModelSource(folder))
    held = [
        x
        for one in layers
        for x in (getattr(one, name, None) for name in ("keys", "values"))
        if x is not None
    ]
    states = [x for one in layers for x in getattr(one, "recurrent_states", {}).values() if x is not None]
    windows = [
        x[..., 1:] for one in layers for x in getattr(one, "conv_states", {}).values() if x is not None
    ]
    assert 3 * (shape.full + shape.sliding) == sum(map(torch.numel, held))
    assert shape.state == sum(map(torch.numel, states + windows))


@pytest.mark.parametrize(
    "target", ["llama.cpp quant.scheme=q4_k_m", "vllm quant.scheme=w4a16", "mlx quant.scheme=mlx4"]
)
def test_the_plan_shows_a_sum_that_is_within_the_memory(run, target):
    plan = run("quantize", *f"target={target}".split(), "quant.serve_memory=2GB", dry_run=True).report.plan
    *parts, total, allowed = (
        float(one.replace(",", "")) for one in re.findall(r"([\d,.]+) MB", plan.decisions["serving"])
    )
    assert "cache for 256 tokens" in plan.decisions["serving"]
    assert (len(parts), allowed) == (3, 2000)
    assert sum(parts) == pytest.approx(total, abs=0.2)
    assert total <= allowed


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("quant.serve_memory=8GB", "needs target=llama.cpp, vllm or mlx"),
        ("quant.serve_memory=8", "needs a unit"),
        ("quant.serve_context=64", "no effect without quant.serve_memory"),
        ("quant.serve_memory=8GB quant.size=1GB", "quant.size and quant.serve_memory set the same limit"),
        ("quant.serve_memory=8GB quant.serve_context=257 target=vllm", "more than the model's 256 tokens"),
    ],
)
def test_what_cannot_be_counted_is_refused(run, settings, cause):
    with pytest.raises(hwqat.UserError, match=cause):
        run("quantize", *settings.split(), dry_run=True)


def test_an_fp8_cache_is_counted_as_half(assets):
    target = VllmFolder(ModelSource(assets.model))
    configs = (Quantization(scheme="fp8", serve_memory="8GB", kv_cache=one) for one in ("fp8", None))
    narrow, wide = (target.serving_bytes(config, 256).cache for config in configs)
    assert wide == 2 * narrow > 0
