"""The hybrids and the other newer families, with llama.cpp as the judge."""

import shutil
from dataclasses import replace
from math import inf
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

import hwqat
from e2e.gguf_families import MODELS, QWEN35, YARN, make_family
from e2e.in_runtimes import quantized
from e2e.test_llama_cpp import CHUNKS, CONTEXT, llama, their_predictions
from e2e.test_target_llama_cpp import SHORT
from hwqat.budget.options import plan_budget
from hwqat.config.schema import Quantization
from hwqat.grids.schemes import grid_of
from hwqat.models.weights import Weights
from hwqat.sources.source import ModelSource
from hwqat.targets.assigning import assign
from hwqat.targets.gguf.families.table import find_architecture
from hwqat.targets.gguf.file import GgufFile
from hwqat.targets.saving import read_weights
from hwqat.testing import make_model

in_llama_cpp = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama.cpp is not on the PATH")
WIDE_HEADS = {"hidden_size": 256, "linear_num_value_heads": 8}


def written(source, path, **settings):
    """The weights that the file holds, rounded to nearest under any `settings`."""
    source.structure = replace(source.structure, along_inputs=bool(source.structure.conv1d_layers))
    assignment = assign(source, Quantization(**settings)) if settings else None
    weights = Weights.of(source.load_with_transformers(), source, assignment)
    target = GgufFile(source, source.tokenizer)
    target.check(assignment)
    target.write(weights, path)
    assert target.differences(weights, path) == []
    if assignment:
        bound = target.header_bytes() + sum(
            target.weight_bytes(assignment, key) for key in source.structure.keys
        )
        assert 0.9 * bound < sum(one.stat().st_size for one in (path, *target.companions(path))) <= bound
    return weights


@torch.no_grad()
def gaps(weights, file, text):
    """For each token, the largest difference between our log-probabilities and llama.cpp's."""
    ids, theirs = their_predictions(file, text)
    model = weights.assemble(torch.float32)
    ours = model(ids.view(CHUNKS, CONTEXT), use_cache=False).logits[:, CONTEXT // 2 : -1].log_softmax(-1)
    assert ours.std(1).mean() > 0.2  # or the model would say the same whatever it reads
    return (ours.maximum(ours.amax(-1, keepdim=True) - 16) - theirs).abs().amax(-1)


@pytest.mark.runtimes
@in_llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_each_family_in_float_and_quantized(assets, tmp_path, name):
    source, file = ModelSource(make_family(tmp_path / "source", name)), tmp_path / "model.gguf"
    assert gaps(written(source, file), file, assets.text).max() < 0.02
    weights = written(source, file, scheme="q5_1")
    # llama.cpp rounds these layers' inputs to 8 bits, which may send a token to another expert.
    assert gaps(weights, file, assets.text).median() < 0.2
    for key, values in GgufFile(source).reader(file)().items():
        torch.testing.assert_close(values, weights.floats(key, torch.float32), rtol=0, atol=1e-6)


@pytest.mark.runtimes
@in_llama_cpp
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_unified", "glm4_moe", "qwen3_next", "smollm3"])
def test_llama_cpp_computes_the_calibrated_model(run, assets, tmp_path, name):
    source = make_family(tmp_path / "source", name)
    made = run("quantize", f"model={source}", "target=llama.cpp", "quant.scheme=q4_k_m")
    weights = read_weights(ModelSource(str(made.model)))
    assert gaps(weights, made.folder / "model.gguf", assets.text).median() < 0.2
    assert made.report.quality.calibrated.kl < made.report.quality.ptq.kl


@pytest.mark.runtimes
@in_llama_cpp
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5_text", {"num_hidden_layers": 8, "layer_types": ["linear_attention", "full_attention"] * 4}),
        ("nemotron_h", {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"] * 3}),
        ("granitemoehybrid dense", {"mamba_d_head": 64, "shared_intermediate_size": 256}),
    ],
)
def test_a_mix_has_llama_quantizes_types(tmp_path, name, changes):
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    source = ModelSource(make_model(tmp_path / "source", name.split()[0], **MODELS[name] | sizes | changes))
    written(source, tmp_path / "float.gguf")
    architecture = find_architecture(source)
    for mix in "q3_k_m", "q4_k_m":
        llama("quantize", tmp_path / "float.gguf", tmp_path / "theirs.gguf", mix, 1)
        theirs = {one.name: one.tensor_type.name for one in gguf.GGUFReader(tmp_path / "theirs.gguf").tensors}
        ours = assign(source, Quantization(scheme=mix)).schemes
        for key in ours.keys() - source.structure.ties.keys():
            assert {theirs[part.name] for part in architecture.parts(key)} == {ours[key].name.upper()}, key


@pytest.mark.runtimes
@in_llama_cpp
def test_deepseeks_transposed_layer_stays_in_float_or_else_keeps_its_quantized_values(assets, tmp_path):
    source, file = ModelSource(make_family(tmp_path / "source", "deepseek_v3")), tmp_path / "model.gguf"
    key = "model.layers.0.self_attn.kv_b_proj.weight"
    assert (
        key in assign(source, Quantization(scheme="q4_k_m")).schemes
    )  # as checkpoints for other targets have it
    source.structure = replace(source.structure, for_llama_cpp=True)
    assert key not in assign(source, Quantization(scheme="q4_k_m")).schemes
    weights = written(source, file, scheme="q8_0", layers=["kv_b_proj=q4_0"])
    types = {one.name: one.tensor_type.name for one in gguf.GGUFReader(file).tensors}
    assert (types["blk.0.attn_k_b.weight"], types["blk.0.attn_v_b.weight"]) == ("F32", "Q4_0")
    assert gaps(weights, file, assets.text).median() < 0.2
    assert GgufFile(source).reader(file)()[key].equal(weights.floats(key, torch.float32))


def test_columns_that_llama_cpp_reorders_get_blocks_that_divide_a_head(tmp_path):
    source = ModelSource(make_model(tmp_path / "source", "qwen3_5_text", **QWEN35 | WIDE_HEADS))
    target, mixer = GgufFile(source, source.tokenizer), "model.layers.0.linear_attn"
    usual = assign(source, Quantization(scheme="q4_k"))
    names = [usual.schemes[f"{mixer}.{layer}.weight"].name for layer in ("in_proj_z", "out_proj")]
    assert names == ["q4_k", "q5_0"]
    budget = plan_budget(Quantization(scheme="q4_k", bits=6), usual, target)
    (options,) = (one.options for one in budget.choices if f"{mixer}.out_proj.weight" in one.keys)
    assert {grid_of(one.scheme).block_size for one in options} == {32}
    with pytest.raises(hwqat.UserError, match=r"out_proj in another order, in heads of 32.*quant\.layers"):
        target.check(assign(source, Quantization(scheme="q4_k", layers=["out_proj=q4_k"])))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_5_text", {"layer_types": ["linear_attention"] + ["full_attention"] * 2}, "layer_types="),
        ("qwen3_5_text", {"linear_key_head_dim": 16}, "linear_value_head_dim=32"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers="),
        ("deepseek_v3", {"rope_parameters": YARN}, "mscale_all_dim=None"),
        ("deepseek_v3", {"num_hidden_layers": 26, "first_k_dense_replace": 25}, "q_lora_rank=96 with 26"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit=5"),
        ("lfm2_moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor=2"),
        ("nemotron_h", {"layers_block_type": ["mlp", "moe"], "mlp_bias": False}, "both mlp and moe"),
        ("granitemoehybrid", {"time_step_limit": (0.01, inf)}, "time_step_limit"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(tmp_path, name, changes, message):
    source = ModelSource(make_model(tmp_path / "source", name.split()[0], **MODELS[name] | changes))
    with pytest.raises(hwqat.UserError, match=message):
        GgufFile(source, source.tokenizer).check(None)


@pytest.mark.runtimes
@in_llama_cpp
def test_gpt2_is_trained_in_the_blocks_that_llama_cpp_has(run, trained, assets, tmp_path):
    source = make_model(tmp_path / "source", "gpt2", torch.bfloat16)
    made = run("qat", f"model={source}", *SHORT, "quant.scheme=q4_0")
    ids, theirs = their_predictions(made.folder / "model.gguf", assets.text)
    ours = trained()(ids).logits[:, CONTEXT // 2 : -1].detach().log_softmax(-1)
    assert (ours - theirs).abs().mean() < 0.01
    assert made.report.quality.calibrated.kl < made.report.quality.ptq.kl
    hwqat.export(made.model, "float", tmp_path / "float")


def test_a_gpt2_whose_groups_run_the_other_way_is_refused_with_the_way_out(tmp_path):
    model = quantized(make_model(tmp_path / "source", "gpt2"), tmp_path / "model", scheme="q4_0")
    with pytest.raises(hwqat.UserError, match=r"along their outputs.*target=llama\.cpp"):
        hwqat.export(model, "gguf", tmp_path / "model.gguf")


def test_further_heads_that_the_file_leaves_out_are_named(tmp_path):
    file = Path(make_model(tmp_path, "qwen3_5_text"), "model.safetensors")
    save_file(load_file(file) | {"mtp.fc.weight": torch.ones(64, 128)}, file, {"format": "pt"})
    (target := GgufFile(source := ModelSource(str(tmp_path)), source.tokenizer)).check(None)
    assert "leaves out the further heads (mtp.fc.weight)" in " ".join(target.notes)
