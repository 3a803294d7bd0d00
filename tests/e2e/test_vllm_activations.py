"""The schemes that round activations in groups, the FP8 cache, and experts in the run's own scheme."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import hwqat
from e2e.in_runtimes import needs
from hwqat.grids.input_groups import fake_quantize_groups
from hwqat.grids.schemes import make_scheme
from hwqat.inference.generation import TextGenerator
from hwqat.layers.cache_rounding import cache_roundings
from hwqat.sources.source import ModelSource
from hwqat.targets import own_process
from hwqat.targets.saving import read_weights
from hwqat.targets.vllm import selector
from hwqat.testing import make_model
from shortcuts import load_float, load_for_inference

SCHEMES = "nvfp4-w4a4", "mxfp4-w4a4", "fp8-block"
WIDE = {"hidden_size": 128, "head_dim": 64, "num_hidden_layers": 1}  # for blocks of 128
EXPERTS = WIDE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
BRIEF = "quant.calibration_tokens=256", "report_samples=0", "data.max_eval_tokens=128"
IDS = torch.randint(200, (2, 48), generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.harmless_patches


@pytest.fixture
def without_vllm(monkeypatch):
    monkeypatch.setattr(own_process, "not_installed", list)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("dense"), "llama", torch.bfloat16, **WIDE)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("mixture"), "qwen3_moe", torch.bfloat16, **EXPERTS)


def distance(found, expected):
    return float((found.float() - expected).detach().norm() / expected.detach().norm())


def in_fp32(model):
    """compressed-tensors expands FP4 to bf16, whose own rounding would flip the codes of activations."""
    model(IDS[:1, :2])
    return nn.Module.float(model)


@pytest.mark.runtimes
@pytest.mark.skipif(bool(own_process.not_installed([*selector.PACKAGES, "triton"])), reason="needs vLLM")
def test_rounded_values_equal_those_of_vllms_own_code(dense, tmp_path):
    x, keys = torch.randn(2, 96, 256, generator=torch.Generator().manual_seed(0))
    x = (x * torch.logspace(-5, 4, 96)[:, None]).bfloat16().float()
    x[0], keys = 0, keys[:, :128] * torch.logspace(-4, 3, 96)[:, None]
    stored, heads = torch.tensor([[0.25], [1.0], [512.0]]), torch.tensor([0.0234375, 1.5625])
    torch.save((x, stored, keys, heads), file := tmp_path / "tensors.pt")
    program = Path(__file__).with_name("vllm_references.py")
    subprocess.run([sys.executable, program, file], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    theirs = torch.load(file)
    for scale, expected in zip(stored, theirs["nvfp4-w4a4"], strict=True):
        assert fake_quantize_groups(x, make_scheme("nvfp4-w4a4"), scale, x.dtype).equal(expected)
    for name in SCHEMES[1:]:
        assert fake_quantize_groups(x, make_scheme(name), None, x.dtype).equal(theirs[name])
    (rounding,) = cache_roundings(hwqat.prepare(load_float(dense), "w4a16", kv_cache="fp8")).values()
    ours = rounding.values(keys.view(1, 96, 2, 64).transpose(1, 2), heads)
    assert ours.transpose(1, 2).reshape(96, 128).equal(theirs["cache"])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_computes_what_was_calibrated_and_trained(dense, tmp_path, scheme):
    model = hwqat.prepare(load_float(dense), scheme, kv_cache="fp8", calibration_tokens=96)
    plain = distance(model(IDS).logits, exact := load_float(dense)(IDS).logits)
    hwqat.calibrate(model, [IDS])
    assert distance(model(IDS).logits, exact) < 0.9 * plain
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD([one for one in model.parameters() if one.ndim == 2], 0.1).step()
    assert model.model.layers[0].self_attn.k_proj.weight.grad.any()  # through the cache's rounding
    for one in (model.model.embed_tokens.weight, *(x for x in model.parameters() if x.ndim == 1)):
        one.data = one.data.bfloat16().float()  # as they are saved beside FP4
    hwqat.save(model, tmp_path / "saved")
    trained, theirs = model(IDS).logits, in_fp32(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))
    rounding = distance(exact, trained)
    assert distance(load_for_inference(tmp_path / "saved").module(IDS).logits, trained) < 0.05 * rounding
    assert distance(theirs(IDS).logits, trained) < 0.2 * rounding


def test_layers_that_vllm_fuses_share_the_scale_that_their_inputs_need(run, tmp_path, without_vllm):
    model = AutoModelForCausalLM.from_pretrained(source := make_model(tmp_path / "source"))
    model.model.layers[0].input_layernorm.weight.data *= 2.0**13
    for part in "qkv":
        getattr(model.model.layers[0].self_attn, f"{part}_proj").weight.data /= 2.0**4
    model.save_pretrained(source)
    made = run("quantize", f"model={source}", "target=vllm", "quant.scheme=nvfp4-w4a4", *BRIEF)
    tensors = load_file(made.folder / "vllm/model.safetensors")
    q, k, v, gate, up = (
        float(tensors[f"model.layers.0.{name}_proj.input_global_scale"])
        for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    )
    assert q == k == v < 1 < gate == up


def test_the_cache_is_rounded_alike_token_by_token_and_uses_the_range_of_fp8(run, dense):
    made = run("quantize", f"model={dense}", "quant.scheme=w8a16", "quant.kv_cache=fp8", *BRIEF)
    model, ids = load_for_inference(made.model).module, IDS[:1]
    whole, first = model(ids, use_cache=False).logits, model(ids[:, :-1])
    cache = first.past_key_values
    torch.testing.assert_close(model(ids[:, -1:], cache=cache).logits, whole[:, -1:], atol=1e-3, rtol=0)
    (rounding,), (layer,) = cache_roundings(model).values(), cache.layers
    for x, scales in zip((layer.keys, layer.values), rounding.scales, strict=True):
        codes = x / scales.view(-1, 1, 1)
        assert codes.equal(codes.to(torch.float8_e4m3fn).float())
        assert (codes.abs().amax((0, 2, 3)) > 448 / 8).all()
    assert not TextGenerator(load_for_inference(made.model)).is_native


class SeparateExperts(nn.ModuleList):
    """A stack of experts as linear layers, the only form in which compressed-tensors rounds their inputs."""

    def __init__(self, count, width, inner):
        shapes = {"gate_proj": (width, inner), "up_proj": (width, inner), "down_proj": (inner, width)}
        super().__init__(
            nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
            for _ in range(count)
        )

    def forward(self, x, chosen, shares):
        each = torch.stack(
            [one.down_proj(nn.functional.silu(one.gate_proj(x)) * one.up_proj(x)) for one in self], 1
        )
        return (each.take_along_dim(chosen[..., None], 1) * shares[..., None]).sum(1)


def with_separate_experts(folder):
    config = AutoConfig.from_pretrained(folder)
    stated = QuantizationConfig.model_validate(vars(config).pop("quantization_config"))
    model = AutoModelForCausalLM.from_config(config)
    for block in model.model.layers:
        sizes = config.num_experts, config.hidden_size, config.moe_intermediate_size
        block.mlp.experts = SeparateExperts(*sizes).to(model.dtype)
    apply_quantization_config(model, stated)
    (compressor := ModelCompressor(quantization_config=stated)).compress_model(model)
    lacking = model.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    assert (lacking.missing_keys, lacking.unexpected_keys) == (["lm_head.weight"], [])  # which is tied
    compressor.decompress_model(model)
    return model.float().eval()


@pytest.mark.parametrize("scheme", [*SCHEMES, "fp8", "w8a8", "nvfp4"])
def test_experts_have_the_runs_scheme_and_compressed_tensors_computes_them(
    run, mixture, without_vllm, scheme
):
    recipe = ("qat", "objective=labels", "train.steps=1") if scheme == SCHEMES[0] else ("quantize",)
    made = run(*recipe, f"model={mixture}", "target=vllm", f"quant.scheme={scheme}", *BRIEF)
    assert {one.scheme for one in made.report.layers if one.name.endswith("experts")} == {scheme}
    assert made.report.quality.calibrated.kl < made.report.quality.ptq.kl
    ours, theirs = load_for_inference(made.model).module, with_separate_experts(made.folder / "vllm")
    x = torch.randn(1, 64, 128, generator=torch.Generator().manual_seed(0))
    found, expected, exact = (one.model.layers[0].mlp(x) for one in (ours, theirs, load_float(mixture)))
    # It expands FP8 and int8 weights in bf16, whose error is a tenth of int8's own.
    assert distance(found, expected) < 0.5 * distance(exact, expected)
    for folder in made.model, made.folder / "vllm":
        with pytest.raises(ValueError, match="Open this folder in vLLM or hwqat"):
            AutoModelForCausalLM.from_pretrained(folder)


def test_a_budget_gives_fp8_to_the_layers_whose_rounding_costs_most(run, tmp_path, without_vllm):
    model = AutoModelForCausalLM.from_pretrained(source := make_model(tmp_path / "source"))
    for block, factor in zip(model.model.layers, (2.0**-6, 1), strict=True):
        block.mlp.down_proj.weight.data *= factor
        block.self_attn.o_proj.weight.data *= factor
    model.save_pretrained(source)
    given = f"model={source}", "target=vllm", "quant.scheme=nvfp4-w4a4", "quant.kv_cache=fp8", *BRIEF
    plain = run("quantize", *given)
    size = (plain.folder / "vllm/model.safetensors").stat().st_size + 16_000
    made = run("quantize", *given, f"quant.size={size}B")
    schemes = {one.name: one.scheme for one in made.report.layers if one.name.endswith("_proj")}
    assert [schemes[f"model.layers.{number}.mlp.up_proj"] for number in (0, 1)] == ["nvfp4-w4a4", "fp8"]
    assert (made.folder / "vllm/model.safetensors").stat().st_size <= size
    assert made.report.quality.result.kl < 0.8 * plain.report.quality.result.kl
    assert ModelSource(made.model).assignment.kv_cache


@needs(*selector.PACKAGES)
@pytest.mark.parametrize(
    ("settings", "kernels", "lacking"),
    [
        (
            "quant.scheme=nvfp4-w4a4 quant.kv_cache=fp8 quant.layers=o_proj=fp8",
            [
                "sm80: MarlinNvFp4 for nvfp4-w4a4",
                "CutlassFP8 for fp8",
                "FLASH_ATTN for the cache",
                "TrtLlmNvFp4",
            ],
            ["On sm80, vLLM has no kernel for model.layers.0.self_attn and its like (the cache)"],
        ),
        ("quant.scheme=mxfp4-w4a4", ["sm100: FlashInferMxFp4", "CutlassExpertsMxfp4"], []),
        ("quant.scheme=fp8-block", ["sm100: DeepGemmFp8Block", "TritonExperts for fp8-block experts"], []),
        ("quant.scheme=w4a16 quant.group_size=64", ["sm80: Marlin", "sm90: Machete"], []),
    ],
)
def test_the_plan_and_the_judge_name_each_gpus_kernels(run, mixture, settings, kernels, lacking):
    made = run(
        "quantize", f"model={mixture}", "target=vllm", "quant.init=rtn", "data.eval=null", *settings.split()
    )
    named = made.report.plan.decisions["served by"]
    assert [one for one in kernels if one not in named] == []
    assert any(named in note for note in made.report.target.notes)
    assert [
        note.partition(", and so")[0] for note in made.report.plan.notes if "no kernel for" in note
    ] == lacking


@needs(*selector.PACKAGES)
def test_a_layer_that_no_gpu_has_a_kernel_for_is_refused_in_the_plan(run, tmp_path):
    source = make_model(tmp_path, head_dim=20, num_attention_heads=8)
    with pytest.raises(
        hwqat.UserError, match=r"no kernel for .*self_attn \(the cache\) on sm80, sm90 or sm100"
    ):
        run(
            "quantize",
            f"model={source}",
            "target=vllm",
            "quant.scheme=w4a16",
            "quant.kv_cache=fp8",
            dry_run=True,
        )


@needs(*selector.PACKAGES)
def test_the_kernels_are_named_from_a_config_alone(run, tmp_path):
    AutoConfig.for_model("llama", num_hidden_layers=2, dtype="bfloat16").save_pretrained(tmp_path / "config")
    made = run("quantize", f"model={tmp_path / 'config'}", "target=vllm", "quant.scheme=fp8", dry_run=True)
    assert "sm90: CutlassFP8;" in made.report.plan.decisions["served by"]


def loaded_by_gpt_oss(folder):
    """Return the stacks that vLLM's own loader of this family makes of the experts' packed tensors."""
    from vllm.model_executor.models import gpt_oss

    loader = gpt_oss.GptOssRoutedExperts
    own = SimpleNamespace(
        moe_config=SimpleNamespace(moe_parallel_config=SimpleNamespace(tp_rank=0)),
        _narrow_for_rank=loader._narrow_for_rank,
        _copy_to_expert=loader._copy_to_expert,
    )
    tensors = {
        name: x for name, x in load_file(folder / "model.safetensors").items() if ".0.mlp.experts." in name
    }
    stacks = {
        f"model.layers.0.mlp.experts.routed_experts.{name.rpartition('.')[2]}": x.new_zeros(4, *x.shape)
        for name, x in tensors.items()
    }
    for name, x in tensors.items():
        if not name.endswith("_bias"):
            expert, stack, shard = gpt_oss.GptOssModel._get_streamed_expert_info(name, stacks)
            loader._load_packed_expert(own, stacks[stack][expert], x, stack, shard)
    return {name.rpartition(".")[2]: x for name, x in stacks.items()}


@needs(*selector.PACKAGES)
def test_gpt_oss_is_stored_as_its_loader_in_vllm_reads_it(run, tmp_path):
    source = make_model(tmp_path / "source", "gpt_oss", torch.bfloat16)
    made = run(
        "quantize", f"model={source}", "target=vllm", "quant.scheme=w4a16", "quant.init=rtn", "data.eval=null"
    )
    stacks, experts = (
        own_process.call(loaded_by_gpt_oss, made.folder / "vllm"),
        load_float(source).model.layers[0].mlp.experts,
    )
    for name, exact in ("w13", experts.gate_up_proj.mT), ("w2", experts.down_proj.mT):
        codes = unpack_from_int32(stacks[f"{name}_weight_packed"].flatten(0, 1), 4, exact.flatten(0, 1).shape)
        assert (
            distance(codes.view(exact.shape) * stacks[f"{name}_weight_scale"].repeat_interleave(32, 2), exact)
            < 0.12
        )


def test_the_experts_of_qwen3_vl_are_stored_one_by_one(run, tmp_path, without_vllm):
    source = make_model(tmp_path / "source", "qwen3_vl_moe", torch.bfloat16)
    made = run(
        "quantize", f"model={source}", "target=vllm", "quant.scheme=fp8", "quant.init=rtn", "data.eval=null"
    )
    tensors, name = (
        load_file(made.folder / "vllm/model.safetensors"),
        "model.language_model.layers.1.mlp.experts",
    )
    found = tensors[f"{name}.2.up_proj.weight"].float() * tensors[f"{name}.2.up_proj.weight_scale"]
    assert distance(found, load_float(source).get_parameter(f"{name}.gate_up_proj")[2].chunk(2)[1]) < 0.04
    assert read_weights(ModelSource(str(made.folder / "vllm"))).load(f"{name}.down_proj").codes.any()
    hwqat.export(made.model, "float", tmp_path / "float")
    assert (
        distance(load_float(tmp_path / "float").get_parameter(f"{name}.gate_up_proj")[2].chunk(2)[1], found)
        < 0.01
    )


@pytest.mark.parametrize(
    ("family", "changes", "settings", "message"),
    [
        ("llama", {}, "quant.scheme=iq4_nl quant.kv_cache=fp8", "no format holds it"),
        ("llama", {}, "target=mlx quant.scheme=w4a16 quant.kv_cache=fp8", "has no FP8 cache"),
        ("deepseek_v3", {}, "quant.scheme=w4a16 quant.kv_cache=fp8", "a latent vector"),
        ("llama", {}, "quant.scheme=fp8-block", "group of 128 does not divide"),
        ("llama", WIDE | {"head_dim": 32}, "target=vllm quant.scheme=fp8-block", "divide its 64 outputs"),
        ("gpt_oss", {}, "target=vllm quant.scheme=nvfp4-w4a4", "Add quant.layers=experts=w4a16"),
        ("mixtral", {}, "target=vllm quant.scheme=fp8 quant.layers=down_proj=nvfp4", "as one layer"),
        ("mixtral", {}, "quant.scheme=w4a16 quant.layers=experts=fp8", "or target=vllm"),
    ],
)
def test_what_cannot_be_served_is_refused_in_the_plan(run, tmp_path, family, changes, settings, message):
    with pytest.raises(hwqat.UserError, match=message):
        run("quantize", f"model={make_model(tmp_path, family, **changes)}", *settings.split(), dry_run=True)


def test_a_model_with_a_cache_has_a_version_of_its_own_and_says_what_an_export_drops(
    run, dense, tmp_path, capsys
):
    made = run("quantize", f"model={dense}", "quant.scheme=w8a16", "quant.kv_cache=fp8", *BRIEF)
    assert json.loads(Path(made.model, "config.json").read_text())["hwqat"]["format_version"] == 2
    hwqat.export(made.model, "float", tmp_path / "float")
    assert "rounds keys and values otherwise" in capsys.readouterr().err
