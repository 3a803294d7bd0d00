"""Large models on the simulated cuda device. test_simulation.py runs these in a process of their own."""

import gc
import json

import pytest
import torch
from transformers import LlamaConfig

import hwqat
from hwqat.backend import discovery
from hwqat.grids.schemes import GRIDS
from hwqat.planning import memory
from hwqat.testing import make_model
from hwqat_simulated import counting


@pytest.fixture(scope="module")
def backend():
    return discovery.select("cuda")


def test_a_70b_model_is_planned_on_one_card_of_80_gb(backend, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    LlamaConfig(dtype="bfloat16", num_attention_heads=64, num_key_value_heads=8, **sizes).save_pretrained(
        tmp_path
    )
    config = {"model": tmp_path, "max_memory": "80GB", "quant.scheme": "w4a16", "quant.kernels": "reference"}
    plan = hwqat.run("quantize", "cuda", config, dry_run=True).plan
    assert 3 * 4 * 28672**2 / 1e9 < float(plan.decisions["memory"].split()[1]) < 80
    assert any("Only the block that is computing" in note for note in plan.notes)


def test_what_quantize_holds_on_the_device_does_not_grow_with_depth(backend, tmp_path, monkeypatch):
    peaks = []
    monkeypatch.setattr(
        memory, "stage_bytes", lambda _, plan, __: {"measuring": 1e15 * (not plan.streams_blocks)}
    )
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(100))))
    config = {"data.train": text, "data.max_seq_len": 16, "data.max_eval_tokens": 16, "report_samples": 0}
    config |= {"quant.kernels": "reference", "quant.scheme": "w8a16", "quant.calibration_tokens": 80}
    for blocks in 1, 3:
        model = make_model(
            tmp_path / f"{blocks}", num_hidden_layers=blocks, intermediate_size=64, head_dim=64
        )
        gc.collect()
        backend.reset_peak_memory()
        before = backend.memory_stats().allocated
        report = hwqat.run(
            "quantize", "cuda", config | {"model": model, "output_dir": tmp_path / f"run{blocks}"}
        )
        peaks.append(backend.memory_stats().peak_allocated - before)
        assert report.quality.result.kl < 1e-2
    one_block = 4 * 64 * (2 * 256 + 2 * 128 + 3 * 64)
    assert peaks[1] - peaks[0] < one_block / 2


def test_the_search_for_scales_launches_no_more_for_a_larger_layer(backend):
    def launches(rows):
        weight = torch.ones(rows, 1024, device=backend.device)
        with counting() as work:
            GRIDS["w8a16"].search(weight, weight[0], True)
        return work.launches

    assert launches(2048) == launches(8)


def test_scales_are_learnt_from_a_stored_teacher(backend, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(100))))
    config = {
        "model": make_model(tmp_path / "model", num_hidden_layers=1),
        "data.train": text,
        "dtype": "fp32",
    }
    config |= {"data.max_seq_len": 16, "data.max_eval_tokens": 16, "report_samples": 0, "train.steps": 1}
    config |= {"objective": "distill", "quant.learn": "scales", "train.teacher_top_k": 8}
    config |= {"quant.scheme": "w4a16", "quant.calibration_tokens": 80}
    first = []
    for device in "cpu", "cuda":
        hwqat.run("qat", device, config | {"output_dir": tmp_path / device})
        first.append(json.loads((tmp_path / device / "metrics.jsonl").read_text()))
    for name in "loss", "grad_norm":
        assert first[1][name] == pytest.approx(first[0][name], rel=0.1)
