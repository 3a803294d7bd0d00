"""Products in int16 and int8, on a model that is wide enough to get them."""

from dataclasses import replace

import pytest
import torch

from hwqat.backend.discovery import select
from hwqat.calibration.block_sequence import BlockSequence
from hwqat.calibration.copies import int8_copy
from hwqat.calibration.measuring_sensitivity import measure_sensitivity
from hwqat.config.schema import TrainedQuantization
from hwqat.data.batches import Batch
from hwqat.data.samples import Sample
from hwqat.inference.generation import TextGenerator
from hwqat.inference.int8_model import int8_model
from hwqat.inference.model import inference_model
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.models.prediction import LanguageModel
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat.targets.quant_plan import plan_quantization
from hwqat.targets.saving import read_weights
from hwqat.testing import make_model
from hwqat.train.objectives import Labels
from hwqat_cpu import plugin
from shortcuts import load_float, on_cpu

pytestmark = [
    pytest.mark.arithmetic,
    pytest.mark.skipif(not plugin.hwqat_int16_matmul(), reason="this CPU has no int16 products"),
]
IDS = torch.randint(2, 320, (8, 32), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("wide"), hidden_size=128, intermediate_size=256)


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen2", False), ("gpt2", True)])
@torch.no_grad()
def test_the_model_that_writes_text_is_close_to_the_float_one(tmp_path, family, tied):
    source = ModelSource(make_model(tmp_path, family, hidden_size=128, tie_word_embeddings=tied))
    model, exact = int8_model(source, read_weights(source), on_cpu("int16")), load_float(tmp_path)
    assert 1e-3 < distance(model.module(IDS).logits, exact(IDS).logits) < 0.1
    assert int8_model(source, read_weights(source), on_cpu("fp32")) is None


@torch.no_grad()
def test_a_cache_in_bf16_gives_nearly_the_same_logits(wide):
    source, logits = ModelSource(wide), []
    model = inference_model(source, read_weights(source), on_cpu("int16"))
    for narrow in False, True:
        options = {
            "do_sample": False,
            "forced_bos_token_id": 5,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        logits.append(TextGenerator(model, narrow)(IDS[:, :1], 2, **options).logits[1])
    assert 0 < distance(logits[1], logits[0]) < 0.03


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_sensitivity_in_int8_is_close_to_the_exact_one_whatever_the_memory_plan(tmp_path, family):
    source, batches = ModelSource(make_model(tmp_path, family, hidden_size=128)), [{"input_ids": IDS}]

    def measure(dtype, graph_bytes=0):
        context = replace(on_cpu(dtype), memory=replace(on_cpu().memory, graph_bytes=graph_bytes))
        blocks = BlockSequence.of(LanguageModel(load_float(tmp_path), source, context), batches)
        return measure_sensitivity(blocks.in_int8(), batches)

    exact, rough = measure("fp32"), measure("int16")
    for key in exact.tokens:
        assert 1e-3 < distance(rough.tokens[key], exact.tokens[key]) < 0.25
        assert distance(rough.outputs[key], exact.outputs[key]) < 0.1
    torch.testing.assert_close(measure("int16", 10**9).flat(), rough.flat(), rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [0, 5])
def test_a_packed_layer_gives_the_float_ones_output_and_gradient(tokens):
    torch.manual_seed(0)
    block, x = torch.nn.Sequential(torch.nn.Linear(128, 192)), torch.randn(tokens, 128, requires_grad=True)
    packed, grad = int8_copy(block, on_cpu("int16").in_int8()), torch.randn(tokens, 192)
    found, exact = ([y, *torch.autograd.grad(y, x, grad)] for y in (packed(x), block(x)))
    assert [name for name, _ in packed.named_parameters()] == ["0.bias"]
    torch.testing.assert_close(found, exact, rtol=0, atol=0.05)


def test_training_in_int16_follows_fp32_and_either_resumes_the_other(run, wide):
    settings = f"model={wide}", "train.steps=2", "data.max_seq_len=32"
    exact, rounded = (run("full", *settings, f"dtype={dtype}") for dtype in ("fp32", "int16"))
    assert rounded.report.plan.decisions["dtype"] == "int16"
    assert rounded.losses != exact.losses
    assert rounded.losses == pytest.approx(exact.losses, rel=1e-3)
    again = run("full", *settings, "train.steps=3", "dtype=int16", f"output_dir={exact.folder}", resume=True)
    assert len(exact.losses) == 3
    assert any("With another dtype" in note for note in again.report.plan.notes)


@pytest.mark.parametrize("backward", ["auto", "exact"])
@pytest.mark.parametrize(("scheme", "dtype"), [("w4a8", "int16"), ("q4_0", "int16"), ("w4a8", "bf16")])
def test_only_auto_takes_gradients_in_int8_and_they_stay_close(wide, scheme, dtype, backward):
    if not on_cpu(dtype).model_kernels.int8_matmul:
        pytest.skip("int8 is not faster here")
    source, found = ModelSource(wide), []
    config = TrainedQuantization(scheme=scheme, init="rtn", backward=backward)
    batch = Batch.of([Sample.of(row) for row in IDS.tolist()], HOST, False)
    for rounds_gradients in False, config.rounds_gradients:
        context = DeviceContext.open(select("cpu"), log := PlanLog(), dtype, True, rounds_gradients)
        setup = ModelSetup(source, context, torch.float32, quant=plan_quantization(source, config, log))
        model = setup.build(read_weights(source))
        (loss := Labels()(model, None, batch)["loss"]).backward()
        layers = model.module.model.norm, model.module.model.layers[0].mlp.up_proj, model.module.lm_head
        found.append((loss.item(), *(layer.weight.grad for layer in layers)))
    (exact_loss, exact_norm, *exact), (loss, norm, *grads) = found
    assert loss == exact_loss
    assert norm.equal(exact_norm)  # what passes through the head is never rounded
    for apart in map(distance, grads, exact):
        assert 1e-3 < apart < 0.06 if backward == "auto" else apart == 0


def test_a_run_with_exact_gradients_resumes_under_the_default(run, wide):
    settings = f"model={wide}", "dtype=int16", "quant.init=rtn", "objective=labels"
    begun = run("qat", *settings, "train.steps=1", "quant.backward=exact")
    assert "backward" not in begun.report.plan.decisions
    plan = run("qat", *settings, "train.steps=2", f"output_dir={begun.folder}", resume=True).report.plan
    assert plan.decisions["backward"] == "int8, in groups"
    assert any("With another quant.backward" in note for note in plan.notes)


@pytest.mark.parametrize(
    "settings", [("qat", "dtype=fp32"), ("distill", "teacher={}", "quant.backward=exact")]
)
def test_gradients_stay_exact_in_fp32_and_without_a_scheme(run, wide, settings):
    plan = run(*(one.format(wide) for one in settings), dry_run=True).report.plan
    assert "backward" not in plan.decisions


def test_without_the_kernel_int16_is_fp32_and_the_plan_says_so(run):
    plan = run("full", "dtype=int16", "quant.kernels=reference", dry_run=True).report.plan
    assert plan.decisions["dtype"] == "fp32"
    assert any("int16" in note for note in plan.notes)
