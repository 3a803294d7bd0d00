"""What only matters for models that do not fit: max_memory, saving in parts, and a simulated 7B step."""

import json
import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import hwqat
from hwqat.backend.facade import Backend
from hwqat.backend.hook_results import MemoryStats
from hwqat.grids import tensors
from hwqat.memory import spill
from hwqat.planning import jobs, memory
from hwqat.targets import safetensors_files
from hwqat.testing import make_model

pytestmark = pytest.mark.no_checkpoints


@pytest.fixture
def plan_7b(run, tmp_path, monkeypatch):
    """The plan for a folder with nothing but Llama-2-7B's config."""
    folder = tmp_path / "7b"
    LlamaConfig(dtype="float16").save_pretrained(folder)

    def plan(gigabytes, *overrides):
        monkeypatch.setattr(Backend, "memory_stats", lambda self: MemoryStats(total=int(gigabytes * 1e9)))
        plan = run("full", f"model={folder}", *overrides, dry_run=True).report.plan
        advice = next((note for note in plan.notes if "may not fit" in note), None)
        return float(re.match(r"about ([\d.]+)", plan.decisions["memory"])[1]), advice

    return plan


def test_the_estimate_is_16_bytes_a_parameter_shared_among_the_ranks(plan_7b, monkeypatch):
    assert plan_7b(200) == (pytest.approx(16 * 6.74, rel=0.05), None)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert 2 * 6.74 < plan_7b(200)[0] < 2 * 6.74 + 7  # and what is gathered


def test_the_suggested_savers_make_the_run_fit(plan_7b):
    _, advice = plan_7b(48)
    needed, more_advice = plan_7b(48, *re.findall(r"\S+=\S+", advice))
    assert f"about {needed} GB" in advice
    assert needed <= 48
    assert more_advice is None


def test_a_run_takes_the_savers_that_it_needs_but_none_whose_key_the_user_set(run, tmp_path):
    LlamaConfig(dtype="float16").save_pretrained(tmp_path / "7b")

    def taken(*overrides):
        settings = f"model={tmp_path / '7b'}", "data.max_seq_len=2048", "train.batch_size=4", *overrides
        notes = run("full", *settings, dry_run=True).report.plan.notes
        return " ".join(note for note in notes if note.startswith("To fit"))

    assert taken("max_memory=1TB") == ""
    assert "takes train.activation_checkpointing=true." in taken("max_memory=130GB")
    with pytest.raises(
        hwqat.UserError, match=r"max_memory is 130.0 GB. With train.activation_checkpointing=true"
    ):
        taken("max_memory=130GB", "train.activation_checkpointing=false")


def test_savers_that_a_run_takes_by_itself_leave_its_result_alone(run, monkeypatch):
    monkeypatch.setattr(Backend, "memory_stats", lambda self: MemoryStats())
    monkeypatch.setattr(memory, "stage_bytes", lambda *_: {})  # scoring outweighs so small a model's step
    settings = "quant.init=rtn", "train.batch_size=16", "train.grad_accum=1"
    free = run("qat", *settings)
    with pytest.raises(hwqat.UserError, match="needs about") as refused:
        run("qat", *settings, "max_memory=1KB")
    least = float(re.search(r"needs about ([\d.]+) MB", str(refused.value))[1])
    tight = run("qat", *settings, f"max_memory={least + 0.1:.1f}MB")
    assert "activation_checkpointing: true" in (tight.folder / "config.yaml").read_text()
    torch.testing.assert_close(tight.weights, free.weights, atol=0, rtol=0)


def test_a_run_that_is_far_too_large_for_its_device_is_refused_before_it_writes(run, tmp_path, monkeypatch):
    monkeypatch.setattr(Backend, "memory_stats", lambda self: MemoryStats(total=10**11, free=10**5))
    for recipe in "qat", "quantize":
        with pytest.raises(
            hwqat.UserError, match=r"the device has 0.1 MB.*max_memory=[\d.]+GB lets it start"
        ):
            run(recipe)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("settings", [["quant.scheme=w4a8"], ["quant.scheme=iq4_nl", "quant.bits=6.5"]])
def test_spilling_all_that_can_be_spilled_changes_no_byte(run, tmp_path, monkeypatch, settings):
    settings = *settings, f"model={make_model(tmp_path / 'bf16', dtype=torch.bfloat16)}", "report_samples=1"
    fit = jobs.fit_quantizing

    def placing(**choices):
        def placed(*arguments):
            context = (setup := fit(*arguments)).context
            return replace(setup, context=replace(context, memory=replace(context.memory, **choices)))

        monkeypatch.setattr(jobs, "fit_quantizing", placed)

    placing(streams_blocks=False)
    monkeypatch.setattr(spill, "LEAST_BYTES", 1 << 60)
    held = run("quantize", *settings)
    placing(streams_blocks=True, spills_activations=True)
    monkeypatch.setattr(spill, "LEAST_BYTES", 1)
    spilled = run("quantize", *settings)
    files = (
        [path.read_bytes() for path in one.folder.glob("model/*.safetensors")] for one in (held, spilled)
    )
    assert next(files) == next(files) != []
    assert (held.report.quality, held.report.samples) == (spilled.report.quality, spilled.report.samples)


@pytest.mark.parametrize(("recipe", "family"), [("qat", "llama"), ("full", "mixtral")])
def test_a_model_saved_in_parts_loads_as_the_whole(run, tmp_path, monkeypatch, recipe, family):
    model = f"model={make_model(tmp_path / family, family)}"
    whole = run(recipe, model, "train.steps=1")
    monkeypatch.setattr(safetensors_files, "FILE_BYTES", 1000)
    parts = run(recipe, model, "train.steps=1")
    index = json.loads((parts.folder / "model/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == whole.weights.keys()
    assert len(set(index["weight_map"].values())) > 2
    states = [AutoModelForCausalLM.from_pretrained(one.model).state_dict() for one in (whole, parts)]
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:The module hierarchy tracking")
def test_blocks_of_llama_2_7b_are_sharded_and_stepped_on_8_simulated_ranks(monkeypatch):
    monkeypatch.setattr(tensors, "WEIGHTS_AT_ONCE", 1 << 24)  # each slice costs fake tensors the same time
    simulate = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/simulated_7b.py"))["simulate"]
    found = simulate(blocks=3)  # the script itself takes all 32
    assert found["parameters held"] == found["parameters stepped"] == found["parameters"] / 8
    # The estimate adds the loss's peak to a block's, which do not coincide. With few blocks that shows.
    assert found["peak bytes"] < found["estimated bytes"] < 1.4 * found["peak bytes"]


@pytest.mark.parametrize("settings", [["target=llama.cpp", "quant.scheme=q4_1"], ["quant.embedding=int4"]])
def test_working_a_few_rows_at_a_time_changes_no_byte(run, monkeypatch, settings):
    def files():
        folder = run("quantize", *settings, "quant.init=rtn").folder
        return {
            path.name: path.read_bytes()
            for end in ("safetensors", "gguf")
            for path in folder.rglob(f"*.{end}")
        }

    whole = files()
    monkeypatch.setattr(tensors, "WEIGHTS_AT_ONCE", 1000)
    assert files() == whole != {}
