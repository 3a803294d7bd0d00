"""`mmproj.gguf`, with llama.cpp as the judge."""

import base64
import io
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer

import hwqat
from e2e.gguf_families import EXPERTS, GEMMA4, LFM2, MODELS, QWEN35, SECTIONS, enliven
from e2e.test_llama_cpp_families import gaps, written
from hwqat.sources.source import ModelSource
from hwqat.targets.gguf import image_runtime
from hwqat.targets.gguf.file import GgufFile
from hwqat.targets.gguf.towers import siglip
from hwqat.targets.gguf.towers.table import TOWERS
from hwqat.testing import make_model
from hwqat.testing.processors import PROCESSORS

in_llama_cpp = pytest.mark.skipif(not shutil.which("llama-mtmd-cli"), reason="llama.cpp is not on the PATH")
QWEN_TOWER = {"vision_config": {"out_hidden_size": 64}}
QWEN2 = {"text_config": {"rope_parameters": SECTIONS | {"mrope_section": [2, 3, 3]}}}
QWEN3 = {"head_dim": 32, "rope_parameters": SECTIONS}
WRAPPERS = {
    "idefics3": {},
    "smolvlm": {},
    "gemma3": {"text_config": {"head_dim": 32, "query_pre_attn_scalar": 32, "num_hidden_layers": 6}},
    "gemma4": {
        "text_config": GEMMA4 | {"use_bidirectional_attention": "vision"},
        "vision_config": {"use_clipped_linears": True, "standardize": True},
    },
    "lfm2_vl": {"text_config": LFM2, "vision_config": {"num_patches": 16}, "projector_hidden_size": 96},
    "mistral3": {
        "text_config": MODELS["ministral3"] | {"model_type": "ministral3"},
        "vision_config": {"head_dim": 16},
    },
    "qwen2_vl": QWEN2,
    "qwen2_5_vl": QWEN2 | {"vision_config": {"out_hidden_size": 64, "fullatt_block_indexes": [1]}},
    "qwen3_vl": QWEN_TOWER | {"text_config": QWEN3},
    "qwen3_vl_moe": QWEN_TOWER | {"text_config": QWEN3 | EXPERTS},
    "qwen3_5": QWEN_TOWER | {"text_config": QWEN35},
    "qwen3_5_moe": QWEN_TOWER | {"text_config": MODELS["qwen3_5_moe_text"]},
}
OLDER_QWEN = {"image_processor_type": "Qwen2VLImageProcessor"}
IMAGE_PROCESSORS = {
    "smolvlm": PROCESSORS["idefics3"].images | {"image_processor_type": "SmolVLMImageProcessor"},
    "mistral3": {"image_processor_type": "PixtralImageProcessor", "patch_size": 14},
    # Its own needs torchvision, and cuts an image of this size in the same way.
    "lfm2_vl": {"image_processor_type": "Siglip2ImageProcessor", "max_num_patches": 16},
    "qwen2_vl": OLDER_QWEN,
    "qwen2_5_vl": OLDER_QWEN,
}


def make_wrapper(folder, family, **changes):
    changes = (PROCESSORS["idefics3"].model if family == "smolvlm" else {}) | WRAPPERS[family] | changes
    if family == "mistral3":
        changes["text_config"] = changes["text_config"] | {"vocab_size": 352}
    enliven(make_model(folder, family, **changes))
    if family == "mistral3":
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], special_tokens=True)
        tokenizer.save_pretrained(folder)
    if family == "idefics3":  # as SmolVLM-256M has it
        config = json.loads((folder / "config.json").read_text())
        config["vision_config"]["model_type"] = family
        (folder / "config.json").write_text(json.dumps(config))
    if family in IMAGE_PROCESSORS:
        (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_PROCESSORS[family]))
    return ModelSource(str(folder))


@contextmanager
def serving(model):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    files = "-m", model, "--mmproj", model.with_name("mmproj.gguf"), "--host", "127.0.0.1", "--port", port
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", "-fit", "off", "--image-min-tokens", 1
    command = ["llama-server", *map(str, (*files, *exact, "-t", 1, "-np", 1, "--chat-template", "chatml"))]

    def post(body):
        for _ in range(600):
            assert server.poll() is None
            try:
                (connection := HTTPConnection("127.0.0.1", port)).request(
                    "POST", "/completion", json.dumps(body)
                )
                if (answer := connection.getresponse()).status != 503:
                    return json.load(answer)
            except ConnectionError:
                pass
            time.sleep(0.05)
        raise TimeoutError

    with subprocess.Popen(
        command, stderr=subprocess.DEVNULL, env=os.environ | {"LLAMA_MEDIA_MARKER": "@"}
    ) as server:
        try:
            yield post
        finally:
            server.kill()


@pytest.mark.runtimes
@in_llama_cpp
@pytest.mark.parametrize("family", WRAPPERS)
def test_llama_cpp_computes_each_wrappers_text_and_image_features(assets, tmp_path, family):
    assert {wrapper for wrapper, _ in TOWERS} == WRAPPERS.keys()
    source, file = make_wrapper(tmp_path / "source", family), tmp_path / "model.gguf"
    weights = written(source, file)
    assert gaps(weights, file, assets.text).max() < 0.02
    (line,) = GgufFile(source, source.tokenizer).judge_companions(weights, file)
    assert float(line.split("error of ")[1].split()[0].rstrip(".")) < 0.01


@pytest.mark.runtimes
@in_llama_cpp
@pytest.mark.parametrize(
    ("family", "start", "end", "count"),
    [
        ("gemma3", "<start_of_image>", "<end_of_image>", 4),
        ("qwen3_vl", "<|vision_start|>", "<|vision_end|>", 4),
    ],
)
@torch.no_grad()
def test_llama_cpp_predicts_after_an_image_what_transformers_does(tmp_path, family, start, end, count):
    source, file = make_wrapper(tmp_path / "source", family), tmp_path / "model.gguf"
    model, token = written(source, file).assemble(torch.float32), source.config.image_token_id
    ids = (
        source.tokenizer(f"the cat{start}").input_ids
        + [token] * count
        + source.tokenizer(f"{end}a").input_ids
    )
    ids, kinds = torch.tensor([ids]), "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
    found = []
    with serving(file) as post:
        for seed in 0, 1:
            image = Image.fromarray(
                np.random.default_rng(seed).integers(256, size=(64, 64, 3), dtype=np.uint8)
            )
            image.save(png := io.BytesIO(), "png")
            prompt = {
                "prompt_string": "the cat@a",
                "multimodal_data": [base64.b64encode(png.getvalue()).decode()],
            }
            answer = post(
                {"prompt": prompt, "n_predict": 1, "n_probs": 50, "logit_bias": [["a", 99]]}
            )  # it is silent on half a character
            top = answer["completion_probabilities"][0]["top_logprobs"]
            pixels = source.processor.image_processor([image], do_resize=False, return_tensors="pt")
            pixels.pop("num_crops", None)
            found.append(model(ids, **pixels, **{kinds: (ids == token).long()}).logits[0, -1].log_softmax(-1))
            theirs = torch.tensor([one["logprob"] for one in top])
            torch.testing.assert_close(found[-1][[one["id"] for one in top]], theirs, rtol=0, atol=0.02)
    assert (found[0] - found[1]).abs().max() > 0.2


@pytest.mark.runtimes
@in_llama_cpp
def test_a_run_leaves_the_projector_within_its_budget_and_a_text_model_takes_it_away(run, assets, tmp_path):
    source = make_wrapper(tmp_path / "source", "idefics3")
    settings = "target=llama.cpp", "quant.scheme=q4_0", "data.eval=null"
    made = run(
        "quantize", f"model={source.name}", *settings, "quant.size=0.62MB", "quant.calibration_tokens=128"
    )
    sizes = [(made.folder / name).stat().st_size for name in ("model.gguf", "mmproj.gguf")]
    assert 0.6e6 < made.report.target.bytes == sum(sizes) <= 0.62e6
    assert "FROM ./model.gguf\nFROM ./mmproj.gguf\n" in (made.folder / "Modelfile").read_text()
    assert any("ran mmproj.gguf on an image" in note for note in made.report.target.notes)
    read = GgufFile(source).reader(made.folder / "model.gguf")()
    assert read.keys() == set(source.structure.keys)
    run("quantize", *settings, "quant.init=rtn", f"output_dir={made.folder}", overwrite=True)
    assert not (made.folder / "mmproj.gguf").exists()


@pytest.mark.runtimes
@in_llama_cpp
def test_an_export_keeps_neither_file_if_llama_cpp_sees_another_image(tmp_path, monkeypatch):
    source, folder = make_wrapper(tmp_path / "source", "gemma3").name, tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(siglip, "PLUS_ONE", replace(siglip.PLUS_ONE, apply=torch.neg))
        with pytest.raises(hwqat.RunError, match="other features of an image"):
            hwqat.export(source, "gguf", folder / "small.gguf")
    assert not list(folder.iterdir())
    (folder / "mmproj-small.gguf").write_text("mine")
    with pytest.raises(hwqat.UserError, match=r"mmproj-small\.gguf exists"):
        hwqat.export(source, "gguf", folder / "small.gguf")
    hwqat.export(source, "gguf", folder / "small.gguf", overwrite=True)
    assert gguf.GGUFReader(folder / "mmproj-small.gguf").fields["clip.projector_type"].contents() == "gemma3"


@in_llama_cpp
def test_a_tower_that_takes_too_long_is_kept_unchecked(tmp_path, monkeypatch):
    monkeypatch.setattr(image_runtime, "IMAGE_SECONDS", 0)
    source, file = ModelSource(make_model(tmp_path / "source", "idefics3")), tmp_path / "model.gguf"
    (line,) = GgufFile(source, source.tokenizer).judge_companions(written(source, file), file)
    assert "mmproj.gguf is not checked" in line


@pytest.mark.parametrize(
    ("changes", "files", "note"),
    [
        ({"audio_config": {"num_hidden_layers": 1}}, 1, "leave out model.audio_tower, model.embed_audio"),
        ({"vision_config": {"hidden_activation": "relu"}}, 0, "tower that has hidden_activation=relu"),
    ],
)
def test_a_tower_that_gets_no_file_is_named(tmp_path, changes, files, note):
    source = ModelSource(make_model(tmp_path, "gemma4", **changes))
    (target := GgufFile(source, source.tokenizer)).check(None)
    assert len(target.companions(Path("model.gguf"))) == files
    assert note in " ".join(target.notes)
