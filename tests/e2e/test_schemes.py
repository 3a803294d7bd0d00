"""Every scheme, from the last training pass to what transformers, gguf and torchao read."""

import json
from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import hwqat
from hwqat import export
from hwqat.backend.facade import Backend
from hwqat.backend.hook_results import Capabilities
from hwqat.grids.schemes import GRIDS
from hwqat.layers.qat_linear import QatLinear
from hwqat.layers.qat_weights import weight_rounding
from hwqat.layers.weight_quantizer import set_quantization
from hwqat.sources.source import ModelSource
from hwqat.targets.compressed_tensors.layout import LAYOUTS
from hwqat.testing import make_model
from shortcuts import load_float

pytestmark = pytest.mark.no_checkpoints

IDS = torch.arange(2, 42).view(2, 20)
QUICK = (
    "optimizer.lr=1e-2",
    "objective=labels",
    "train.steps=2",
    "train.save_every=0",
    "quant.calibration_tokens=256",
)
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}


@torch.no_grad()
def weights_of_a_pass(model):
    """What each quantized layer hands to its matmul, and what embedding and head give for the identity."""
    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, QatLinear):
            key = f"{name.removesuffix('.base_layer')}.weight"

            def spy(x, weight, key=key):
                found[key] = weight.T.float()
                return x @ weight

            def integer_spy(x, weight, spy=spy):
                return spy(x.dequantize(torch.float32), weight.dequantize(torch.float32).T)

            native = layer.kernels.native
            native = replace(native, integer_product=native.integer_product and integer_spy)
            layer.by_weight["weight"] = replace(layer.kernels, matmul=spy, native=native)
    model(IDS)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if weight_rounding(head):
        found["model.embed_tokens.weight"] = embedding(torch.arange(len(embedding.weight)))
        found["lm_head.weight"] = head(torch.eye(head.in_features)).T
    return found


def expanded(folder, dtype="auto"):
    """By compressed-tensors, which does so on the first pass."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model(IDS)
    return model


def kl(ours, theirs):
    p, q = (model(IDS).logits.float().log_softmax(-1) for model in (ours, theirs))
    return (p.exp() * (p - q)).sum(-1).mean()


def assert_equal(used, read):
    assert len(used) >= 14
    for key, weight in used.items():
        assert torch.equal(read(key).float(), weight), key


@pytest.mark.parametrize(
    "settings",
    [
        *(f"quant.scheme={name}" for name in LAYOUTS if not GRIDS[name].rounds_input_groups),
        "quant.scheme=w4a8 quant.symmetric=false",
        "quant.scheme=w3a16 quant.symmetric=false quant.group_size=16",
        "quant.scheme=w8a8 quant.symmetric=false",
        "quant.scheme=w4a8 quant.positive_scales=true quant.embedding=int8",
        "quant.scheme=w2a16 quant.layers=mlp=w4a8,down_proj=w8a16,v_proj=q4_0 quant.embedding=int4",
    ],
)
def test_the_weights_of_the_last_pass_are_those_that_each_library_reads(run, trained, tmp_path, settings):
    finished = run("qat", *QUICK, *settings.split())
    used, shipped = weights_of_a_pass(trained()), expanded(finished.model)
    assert_equal(used, shipped.get_parameter)
    assert kl(trained(), shipped) < 2e-3

    export(finished.model, "float", tmp_path / "float")
    assert_equal(used, AutoModelForCausalLM.from_pretrained(tmp_path / "float").get_parameter)

    if ModelSource(finished.model).assignment.main.name in ("mxfp4", "w8a8-asym"):
        with pytest.raises(hwqat.UserError, match="torchao cannot run"):
            export(finished.model, "torchao", tmp_path / "torchao")
        return
    if "fp8" in settings and torch.__version__ < "2.13":
        pytest.skip("on a CPU, this torch has no fp8 product with a scale for each row")
    export(finished.model, "torchao", tmp_path / "torchao")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "torchao")
    assert all(type(theirs.get_parameter(key)).__module__.startswith("torchao") for key in used)
    assert_equal(used, lambda key: theirs.get_parameter(key).dequantize())
    assert kl(trained(), theirs) < 2e-3


@pytest.mark.parametrize(
    ("recipe", "scheme"), [("qat", "q4_0"), ("qat-lora", "q4_0"), ("qat", "q8_0"), ("qat", "mxfp4")]
)
def test_gguf_reads_the_weights_of_the_last_pass(run, trained, tmp_path, recipe, scheme):
    source = make_model(tmp_path / "source", "qwen3", torch.bfloat16, head_dim=16, tie_word_embeddings=False)
    finished = run(recipe, *QUICK, f"model={source}", f"quant.scheme={scheme}")
    export(finished.model, "gguf", tmp_path / "m.gguf")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)

    def read(key):
        tensor = stored[names.get_name(key, [".weight"])]
        assert tensor.tensor_type.name == (scheme.upper() if "layers" in key else "Q8_0")
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

    used = weights_of_a_pass(trained())
    assert ("lm_head.weight" in used) == (scheme != "mxfp4")
    assert_equal(used, read)
    assert_equal(used, expanded(finished.model).get_parameter)


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("llama", False), ("gemma3_text", True)])
def test_an_int8_embedding_and_head_are_trained_through_and_stored_once(run, trained, tmp_path, family, tied):
    source = make_model(tmp_path / "source", family, tie_word_embeddings=tied, head_dim=16)
    finished = run("qat", *QUICK, f"model={source}", "quant.scheme=w4a16", "quant.embedding=int8")
    assert finished.weights["model.embed_tokens.weight"].dtype == torch.int8
    assert ("lm_head.weight" in finished.weights) != tied
    assert finished.report.quantized_share > 0.99
    assert finished.report.quality.result.bytes == sum(tensor.nbytes for tensor in finished.weights.values())
    ours = trained()(IDS).logits
    again = load_float(finished.model)
    assert (again.lm_head.weight is again.model.embed_tokens.weight) == tied
    for model in expanded(finished.model), again:
        torch.testing.assert_close(model(IDS).logits, ours)


def test_the_loss_and_its_gradient_are_those_of_the_rounded_embedding(run, trained, assets, tmp_path):
    settings = "quant.scheme=w8a16", "quant.embedding=int4", "quant.init=rtn", "objective=labels"
    step = "train.steps=1", "optimizer.name=sgd", "optimizer.lr=1", "optimizer.warmup_steps=0"
    export(run("qat", *settings, "optimizer.lr=0").model, "float", tmp_path / "rounded")
    moves, losses = [], []
    for recipe, start, more in ("qat", assets.model, settings), ("full", tmp_path / "rounded", ()):
        losses += run(recipe, f"model={start}", f"data.train={assets.text}", *step, *more).losses
        before = load_file(f"{start}/model.safetensors")["model.embed_tokens.weight"]
        moves.append(trained().get_input_embeddings().weight.detach() - before)
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    assert moves[0].abs().max() > 1e-3
    torch.testing.assert_close(*moves)


@pytest.mark.parametrize(
    ("family", "changes", "settings", "scheme"),
    [
        ("mixtral", MIXTRAL, "quant.scheme=w4a8", "w4a16"),
        ("mixtral", MIXTRAL, "quant.scheme=nvfp4", "mxfp4"),
        ("qwen3_moe", QWEN_MOE, "quant.scheme=q4_0 train.activation_checkpointing=true", "q4_0"),
        (
            "qwen3_moe",
            QWEN_MOE,
            "quant.scheme=w3a16 quant.symmetric=false quant.layers=experts=w8a16",
            "w8a16",
        ),
    ],
)
def test_experts_are_trained_through_and_packed(run, trained, tmp_path, family, changes, settings, scheme):
    source = make_model(tmp_path / "source", family, torch.bfloat16, **changes)
    finished = run("qat", *QUICK, f"model={source}", *settings.split())
    layers = {layer.name: layer for layer in finished.report.layers}
    experts = layers["model.layers.1.mlp.experts"]
    assert experts.scheme == scheme
    assert experts.bytes < experts.parameters * (GRIDS[scheme].scheme.weight_bits + 1.1) / 8
    packed = sum(layer.parameters for layer in layers.values() if "float" not in layer.scheme)
    assert finished.report.quantized_share == packed / sum(layer.parameters for layer in layers.values())

    export(finished.model, "float", tmp_path / "float")
    given = (
        torch.randn(4, 64, generator=torch.Generator().manual_seed(0)),
        torch.arange(4)[:, None],
        torch.ones(4, 1),
    )
    ours = trained().model.layers[1].mlp.experts
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "float").model.layers[1].mlp.experts
    assert torch.equal(ours(*given), theirs(*given))
    for key, loaded in expanded(finished.model).model.layers[1].mlp.experts.named_parameters():
        assert torch.equal(loaded, theirs.get_parameter(key).to(loaded.dtype))
    start = AutoModelForCausalLM.from_pretrained(source).model.layers[1].mlp.experts
    assert not torch.equal(ours.down_proj, start.down_proj.float())
    set_quantization(trained(), False)
    assert not torch.equal(ours(*given), theirs(*given))


def test_layers_that_transformers_expands_on_loading_keep_their_fp16_scales(run, trained, tmp_path):
    source = make_model(tmp_path / "source", "gpt2", torch.bfloat16)
    shipped = expanded(run("qat", *QUICK, f"model={source}", "quant.scheme=q4_0").model)
    used = weights_of_a_pass(trained())
    assert len(used) == 8
    assert all(torch.equal(shipped.get_parameter(key).T, weight) for key, weight in used.items())


def test_compiled_blocks_round_their_experts(run, monkeypatch, tmp_path):
    monkeypatch.setattr(Backend, "capabilities", Capabilities(compile_backend=lambda graph, inputs: graph))
    source = make_model(tmp_path / "source", "mixtral", num_hidden_layers=1, **MIXTRAL)
    settings = *QUICK, f"model={source}", "quant.scheme=w2a16", "quant.kernels=reference"
    assert run("qat", *settings, "compile=true").losses == pytest.approx(
        run("qat", *settings).losses, rel=1e-5
    )


def test_the_later_pattern_wins_and_the_report_says_what_each_layer_got(run):
    finished = run(
        "quantize", "quant.scheme=w3a16", "quant.layers=mlp=4w,layers.1.*.down_proj=w8a8", "quant.skip=o_proj"
    )
    layers = {layer.name.removeprefix("model.layers."): layer.scheme for layer in finished.report.layers}
    names = "0.self_attn.q_proj", "0.mlp.down_proj", "1.mlp.down_proj", "0.self_attn.o_proj"
    assert [layers[name] for name in names] == ["w3a16", "w4a16", "w8a8", "float32"]
    assert finished.weights["model.layers.0.self_attn.q_proj.weight_packed"].nbytes == 64 * 64 * 3 // 8
    assert json.loads((finished.folder / "model/config.json").read_text())["hwqat"]["scheme"] == "w3a16"


@pytest.mark.parametrize("scheme", ["q4_0", "fp8"])
def test_steps_before_the_start_step_round_nothing(run, assets, scheme):
    common = f"data.train={assets.chat}", "train.steps=2", "train.save_every=0"
    delayed = run("qat", *common, "objective=labels", f"quant.scheme={scheme}", "quant.start_step=1").losses
    plain = run("full", *common).losses
    assert delayed[0] == plain[0]
    assert delayed[1] != plain[1]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", "quant.scheme=q4_0 quant.group_size=64", "q4_0 fixes its own groups"),
        ("llama", "quant.scheme=fp8 quant.symmetric=false", "fp8 has no zero points"),
        ("llama", "quant.scheme=q4_0 quant.positive_scales=true", "q4_0 fixes its own scales"),
        ("llama", "quant.layers=down_proj", "PATTERN=SCHEME"),
        ("llama", "quant.layers=down_proj=w8a61", "Did you mean w8a16"),
        ("llama", "quant.layers=dwn_proj=w8a16", "Did you mean down_proj"),
        ("llama", "quant.embedding=int8 quant.skip=lm_head", "quant.skip names"),
        ("llama", "quant.scheme=mxfp4 quant.layers=v_proj=q8_0", "cannot hold the scales of q8_0"),
        ("gpt2", "quant.scheme=w4a16 quant.layers=c_fc=w8a16", "one scheme only"),
        ("mixtral", "quant.skip=experts", "quant.layers=experts=w8a16"),
        ("mixtral", "quant.layers=experts=w8a8", "Use w8a16"),
        ("mixtral", "quant.layers=down_proj=w8a16", "all in one scheme"),
    ],
)
def test_what_cannot_be_shipped_is_refused_in_the_plan(run, tmp_path, family, settings, message):
    with pytest.raises(hwqat.UserError, match=message):
        run("qat", f"model={make_model(tmp_path / 'source', family)}", *settings.split(), dry_run=True)
