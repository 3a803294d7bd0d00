"""The preallocated cache and the backend's decoder, against transformers' own `generate`."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from hwqat import export
from hwqat.inference.generation import TextGenerator
from hwqat.layers.packed import weight_bytes
from hwqat.testing import make_model
from shortcuts import load_float, load_for_inference

pytestmark = pytest.mark.arithmetic

PROMPTS = torch.randint(2, 320, (3, 5), generator=torch.Generator().manual_seed(0))
NEW = 12
ROPE = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
# The family, its settings, and whether the backend's decoder takes it.
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": ROPE}, True),
    "mistral": ("mistral", {"sliding_window": None, "tie_word_embeddings": False}, True),
    "qwen2": ("qwen2", {}, True),
    "qwen3": ("qwen3", {"head_dim": 32}, True),
    "sliding": ("mistral", {"sliding_window": 4}, False),
    "gelu": ("llama", {"hidden_act": "gelu"}, False),
    "granite": ("granite", {"residual_multiplier": 0.3}, False),
    "gpt2": ("gpt2", {}, False),
    "mamba": ("mamba", {}, False),
}


def logits(write, prompts):
    """At each step of one fixed continuation."""
    forced = iter(range(10, 10 + NEW))

    def force(_, scores):
        return torch.zeros_like(scores).index_fill_(1, torch.tensor([next(forced)]), 1.0)

    options = {"return_dict_in_generate": True, "output_logits": True, "logits_processor": [force]}
    return torch.stack(write(prompts, max_new_tokens=NEW, do_sample=False, **options).logits)


def writer(folder, dtype="fp32", native=True):
    return TextGenerator(load_for_inference(folder, dtype, native))


@pytest.mark.parametrize("name", MODELS)
def test_every_step_gives_transformers_logits(name, tmp_path, monkeypatch):
    monkeypatch.setattr("hwqat.inference.kv_cache.AHEAD", 6)  # so that the cache fills up on the way
    family, settings, is_native = MODELS[name]
    model = AutoModelForCausalLM.from_pretrained(make_model(tmp_path, family, **settings), use_kernels=False)
    torch.manual_seed(0)
    for parameter in model.parameters():  # biases start at 0, and norms at 1
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(tmp_path)
    write = writer(str(tmp_path))
    assert write.is_native == is_native
    for prompts in PROMPTS[:1], PROMPTS[:1, :1], PROMPTS:
        torch.testing.assert_close(
            logits(write, prompts), logits(model.generate, prompts), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "settings",
    [
        "quant.scheme=w4a8 quant.skip=up_proj quant.layers=k_proj=w8a8",
        "quant.scheme=q4_0",
        "quant.scheme=w3a16",
    ],
)
def test_packed_models_decode_as_the_reference_kernels_do(run, tmp_path, settings, dtype):
    source = make_model(tmp_path / "source", dtype=torch.bfloat16)
    folder = run("quantize", f"model={source}", "quant.init=rtn", *settings.split()).model
    write = writer(folder, dtype)
    assert write.is_native
    found, expected = logits(write, PROMPTS[:1]), logits(writer(folder, native=False), PROMPTS[:1])
    is_exact = dtype == "fp32" and "a8" not in settings
    assert (found - expected).norm() / expected.norm() < (1e-5 if is_exact else 0.04)


def test_layers_that_the_decoder_cannot_take_run_in_the_models_own_code(run):
    finished = run("generate", f"model={run('quantize', 'quant.scheme=fp8', 'quant.init=rtn').model}")
    assert finished.report.plan.decisions["decoder"] == "the model's own code"
    assert finished.report.speed.tokens


def test_a_models_own_generation_settings_still_apply(assets):
    model, write = AutoModelForCausalLM.from_pretrained(assets.model), writer(assets.model)
    for settings in {"repetition_penalty": 3.0}, {"num_beams": 2}:
        for one in model, write._model:
            one.generation_config.update(**settings)
        assert torch.equal(write(PROMPTS[:1], NEW), model.generate(PROMPTS[:1], max_new_tokens=NEW))


@pytest.mark.parametrize("rope", [ROPE, {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}])
def test_the_token_loop_writes_streams_and_stops_as_transformers_does(rope, tmp_path, monkeypatch):
    monkeypatch.setattr("hwqat.inference.kv_cache.AHEAD", 6)
    monkeypatch.setattr("hwqat.inference.token_loop.ANGLES_AHEAD", 4)
    folder = make_model(tmp_path, rope_parameters=rope, max_position_embeddings=8, initializer_range=0.2)
    model, write = AutoModelForCausalLM.from_pretrained(folder), writer(folder)
    monkeypatch.setattr(TextGenerator, "_forward", None)  # which transformers' own loop would need

    def written(generate, **options):
        torch.manual_seed(0)
        heard = []
        streamer = SimpleNamespace(
            put=lambda ids: heard.append(ids.tolist()), end=lambda: heard.append("end")
        )
        return generate(PROMPTS[:1], max_new_tokens=NEW, streamer=streamer, **options)[0].tolist(), heard

    endless = written(model.generate, eos_token_id=None)[0]
    assert len(endless) == PROMPTS.shape[1] + NEW
    for options in {"eos_token_id": None}, {"eos_token_id": endless[-4]}, {"do_sample": True, "top_k": 5}:
        assert written(write, **options) == written(model.generate, **options)


@pytest.mark.parametrize("tied", [True, False])
def test_a_quantized_embedding_and_head_stay_codes(run, tmp_path, tied):
    source = make_model(tmp_path / "source", tie_word_embeddings=tied)
    finished = run("quantize", f"model={source}", "quant.scheme=q4_0", "quant.init=rtn")
    model = load_for_inference(finished.model).module
    assert {parameter.ndim for parameter in model.parameters()} == {1}
    assert weight_bytes(model) == pytest.approx(finished.report.quality.result.bytes, rel=0.03)
    expected = load_float(finished.model)(PROMPTS).logits
    torch.testing.assert_close(model(PROMPTS).logits, expected, rtol=1e-4, atol=1e-4)
    assert not [module for module in model.modules() if "weight" in vars(module)]


def test_lm_eval_scores_a_packed_head_as_the_float_one_of_the_same_values(run, own_task, tmp_path):
    packed = run("quantize", "quant.scheme=q4_0", "quant.init=rtn").model
    export(packed, "float", tmp_path / "float")
    task = own_task("the cat sees a dog. my sister paints the old king.")
    found, expected = (
        run("eval", f"model={one}", f"tasks={task}").report for one in (packed, tmp_path / "float")
    )
    assert found.tasks["mine"] == pytest.approx(expected.tasks["mine"], rel=1e-4)
    assert found.quality.result.perplexity == pytest.approx(expected.quality.result.perplexity, rel=1e-4)


def test_a_head_is_narrowed_only_if_that_loses_nothing(tmp_path):
    for dtype, spared in (torch.bfloat16, 320 * 64 * 2), (torch.float32, 0):
        write = writer(make_model(tmp_path / str(dtype), dtype=dtype))
        assert write.is_native
        assert weight_bytes(write._model) - write.bytes_per_token == spared
