"""Recurrent blocks, experts and blocks that share state, under calibration."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import hwqat
from hwqat.calibration.block_sequence import BlockSequence
from hwqat.data.batches import Batch
from hwqat.data.samples import Sample
from hwqat.models.prediction import LanguageModel
from hwqat.sources.source import ModelSource
from hwqat.testing import make_model
from shortcuts import load_float, load_for_inference, on_cpu

pytestmark = pytest.mark.no_checkpoints

IDS = torch.arange(2, 34).view(1, -1)


@pytest.mark.parametrize(
    ("family", "spared"),
    [
        ("qwen3_5_moe_text", {"in_proj_a", "in_proj_b", "shared_expert_gate"}),
        ("jamba", {"x_proj", "dt_proj"}),
        ("nemotron_h", set()),
        ("llama", set()),
    ],
)
def test_the_projections_that_steer_a_recurrence_are_found(tmp_path, family, spared):
    structure = ModelSource(make_model(tmp_path, family)).structure
    assert {name.rpartition(".")[2] for name in structure.sensitive} == spared
    assert structure.is_recurrent == (family != "llama")


def test_a_budget_is_met_on_a_hybrid_and_spares_its_small_projections(run, tmp_path):
    model = make_model(tmp_path / "model", "qwen3_5_moe_text", head_dim=32)
    report = run(
        "quantize", f"model={model}", "quant.scheme=w4a16", "quant.size=240KB", "quant.calibration_tokens=512"
    ).report
    assert report.quality.result.bytes <= 240_000
    assert report.quality.calibrated.kl < report.quality.ptq.kl
    assert {one.scheme for one in report.layers if one.name.endswith(("in_proj_a", "mlp.gate"))} == {
        "float32"
    }


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "nemotron_h"])
def test_the_plan_refuses_to_pack_for_a_model_that_would_leak(run, tmp_path, family):
    model = LanguageModel(
        load_float(make_model(tmp_path / "m", family)), ModelSource(str(tmp_path / "m")), on_cpu()
    )
    rows = [
        Sample.join([Sample.of(first, [-100] * 3), Sample.of([3, 4, 5])]) for first in ([1, 2, 3], [6, 7, 8])
    ]
    assert not torch.allclose(*(model.predict(Batch.of([row], torch.device("cpu"))).hidden for row in rows))
    with pytest.raises(hwqat.UserError, match="cannot keep packed samples apart"):
        run("full", f"model={tmp_path / 'm'}", "data.packed=true", dry_run=True)


@pytest.mark.parametrize(("family", "scheme"), [("mixtral", "w4a16"), ("gpt_oss", "q4_0")])
def test_calibration_brings_experts_closer_than_rounding_does(run, tmp_path, family, scheme):
    model = make_model(tmp_path / "model", family, head_dim=16)
    settings = f"quant.scheme={scheme}", "quant.layers=self_attn=q8_0", "quant.embedding=float"
    report = run("quantize", f"model={model}", *settings, "quant.calibration_tokens=1024").report
    assert {one.scheme for one in report.layers if one.name.endswith("experts")} == {scheme}
    assert report.quality.calibrated.kl < 0.6 * report.quality.ptq.kl
    assert report.experts.total == 8


def test_an_expert_that_gets_no_token_is_rounded_and_counted(run, tmp_path):
    model = load_float(folder := make_model(tmp_path / "model", "gpt_oss", head_dim=16))
    model.model.layers[1].mlp.router.bias.data[3] = -1e4
    model.save_pretrained(folder)
    finished = run(
        "qat", f"model={folder}", "quant.scheme=q4_0", "quant.calibration_tokens=512", "optimizer.lr=0"
    )
    assert (finished.report.experts.total, finished.report.experts.unreached) == (8, 1)
    assert any("no token to 1 of 8 experts" in note for note in finished.report.plan.notes)
    before, after = (
        one.model.layers[1].mlp.experts.down_proj[3]
        for one in (model, load_for_inference(finished.model).module)
    )
    assert 0 < (after - before).norm() < 0.12 * before.norm()
    # Its stacks are (in, out), and a block of 32 inputs has 16 values at most.
    assert max(len(block.unique()) for block in after.T.reshape(-1, 32)) <= 16


def test_experts_that_transformers_cannot_load_packed_stay_in_float_with_a_note(run, tmp_path):
    model = make_model(tmp_path / "model", "gpt_oss", head_dim=16)
    finished = run("quantize", f"model={model}", "quant.init=rtn", "data.train=null")
    assert any("stay in float" in note for note in finished.report.plan.notes)
    assert not any(AutoModelForCausalLM.from_pretrained(finished.model, output_loading_info=True)[1].values())


@pytest.mark.parametrize("family", ["gemma4", "qwen3_vl"])
@torch.no_grad()
def test_a_block_at_a_time_gives_the_whole_models_state_on_an_image(tmp_path, family):
    from PIL import Image

    source = ModelSource(make_model(tmp_path, family))
    model, text = load_float(tmp_path), f"the cat{source.processor.image_token} sees a dog"
    inputs = dict(
        source.processor(
            text=[text], images=[[Image.radial_gradient("L").convert("RGB")]], return_tensors="pt"
        )
    )
    seen = []
    with model.get_submodule(source.structure.blocks[-1]).register_forward_hook(
        lambda *given: seen.append(given[2])
    ):
        model(**inputs)
    chain = BlockSequence.of(LanguageModel(model, source, on_cpu()), [inputs])
    hidden = chain.first_state(inputs)
    for name, call in zip(chain.names, chain.calls(inputs), strict=True):
        hidden = call.given(hidden, torch.device("cpu")).run(chain.float_block(name))
    assert chain.shares == (family == "gemma4")
    torch.testing.assert_close(hidden, seen[0], rtol=1e-4, atol=1e-4)
