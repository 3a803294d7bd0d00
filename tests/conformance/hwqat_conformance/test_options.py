"""The recipe options that go through a backend's hooks, against the same run without them."""

import gc
import json
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

import hwqat

OFFLOAD, ACTIVATIONS = {"optimizer.cpu_offload": True}, {"train.activation_offloading": True}
CLIPPED = {"train.clip_grad_norm": 0.5, "train.grad_accum": 2}
# The recipe, what both runs have, and what should save memory.
SAVERS = {
    "cpu_offload": ("full", CLIPPED, OFFLOAD),
    "cpu_offload-lora": ("lora", CLIPPED, OFFLOAD),
    "cpu_offload-in_backward": ("full", {}, OFFLOAD | {"optimizer.in_backward": True}),
    "cpu_offload-8bit": ("full", {"optimizer.name": "adamw-8bit"}, OFFLOAD),
    "activation_offloading": ("full", {}, ACTIVATIONS),
    "activation_offloading-checkpointing": (
        "lora",
        {},
        ACTIVATIONS | {"train.activation_checkpointing": True},
    ),
}


@pytest.fixture
def train(backend, assets, tmp_path):
    numbers = count()

    def train(recipe, settings):
        folder = tmp_path / str(next(numbers))
        config = assets.training(assets.text) | settings | {"output_dir": str(folder)}
        return hwqat.run(recipe, backend.name, config), folder

    return train


@pytest.mark.parametrize("saver", SAVERS)
def test_recipe_saves_memory(backend, assets, train, saver):
    if backend.shares_host_memory:
        pytest.skip("its memory is the host's")
    recipe, common, saving = SAVERS[saver]
    # A large epsilon, because Adam would turn rounding noise in a tiny gradient into a full step.
    common = common | {"optimizer.eps": 1e-3}
    peaks, weights = [], []
    for settings in (common, common | saving):
        gc.collect()
        report, folder = train(recipe, settings)
        peaks.append(report.speed.peak_memory_bytes)
        weights.append(load_file(folder / "model/model.safetensors"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    start = load_file(f"{assets.model}/model.safetensors")
    assert not all(torch.equal(weights[1][key], start[key]) for key in start), "the run made no update"
    assert peaks[0] is None or peaks[1] < peaks[0]


def test_recipe_is_profiled(train):
    _, folder = train(
        "full", {"profiler.enabled": True, "profiler.wait_steps": 0, "profiler.active_steps": 1}
    )
    (trace,) = (folder / "profile").glob("*.json")
    assert "aten::" in json.dumps(json.loads(trace.read_text()))
