"""Training from codes: nothing is quantized twice, and the int8 backward pass learns the same."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

import hwqat
from hwqat.plugin import QuantKernels, hookimpl
from hwqat.train.trainer import Trainer
from hwqat_cpu import plugin as cpu

pytestmark = [pytest.mark.arithmetic, pytest.mark.usefixtures("ships_trained"), pytest.mark.no_checkpoints]

LAYERS, INPUTS = 14, 8  # of the tiny model's two blocks
STEPS, MICRO_BATCHES = 3, 2
ACCUMULATING = f"train.grad_accum={MICRO_BATCHES}"


@pytest.fixture
def calls(monkeypatch):
    """How often each kernel ran inside the training steps."""
    every, in_steps, offer, step = Counter(), Counter(), cpu.hwqat_quant_kernels, Trainer.step

    def counting(name, kernel):
        return lambda *given: (every.update([name]), kernel(*given))[1]

    @hookimpl
    def counted(scheme, in_features, dtype):
        kernels = offer(scheme, in_features, dtype).variants[-1]
        return replace(
            kernels, **{name: counting(name, one) for name, one in vars(kernels).items() if callable(one)}
        )

    def counted_step(self, number):
        every.clear()
        metrics = step(self, number)
        in_steps.update(every)
        return metrics

    monkeypatch.setattr(cpu, "hwqat_quant_kernels", counted)
    monkeypatch.setattr(Trainer, "step", counted_step)
    return in_steps


@pytest.mark.parametrize(
    ("recipe", "init", "recomputing"),
    [("qat", "rtn", False), ("qat", "calibrated", True), ("qat-lora", "rtn", True)],
)
@pytest.mark.harmless_patches
@pytest.mark.own_stages
def test_a_weight_is_quantized_once_a_step_and_the_result_is_the_same(run, calls, recipe, init, recomputing):
    settings = ACCUMULATING, f"quant.init={init}", f"train.activation_checkpointing={recomputing}"
    kernel, forward_passes = (
        "quantize_weight" if init == "rtn" else "quantize_on_grid",
        STEPS * MICRO_BATCHES * (1 + recomputing),
    )
    kept = run(recipe, *settings)
    assert calls[kernel] == STEPS * LAYERS
    assert calls["quantize_activations"] == forward_passes * INPUTS
    assert not [name for name in calls if name.startswith("fake")]
    assert calls["integer_product"] >= STEPS * MICRO_BATCHES * LAYERS
    calls.clear()
    afresh = run(recipe, *settings, "quant.keep_codes=false")
    assert calls[kernel] > STEPS * MICRO_BATCHES * LAYERS
    torch.testing.assert_close(kept.weights, afresh.weights, rtol=0, atol=0)


def test_kept_codes_are_fresh_when_the_optimizer_steps_inside_the_backward_pass(run):
    settings = "quant.init=rtn", "optimizer.in_backward=true", "train.eval_every=1"
    assert run("qat", *settings).losses == run("qat", *settings, "quant.keep_codes=false").losses


def test_a_backend_with_only_fake_kernels_runs_on_the_reference(run, monkeypatch):
    @hookimpl
    def only_fake():
        kinds = "weight", "on_grid", "activations"
        return QuantKernels(name="fake", **{f"fake_quantize_{kind}": pytest.fail for kind in kinds})

    expected = run("qat", "quant.kernels=reference")
    monkeypatch.setattr(cpu, "hwqat_quant_kernels", only_fake)
    monkeypatch.delattr(cpu, "hwqat_matmul")
    monkeypatch.delattr(cpu, "hwqat_model_kernels")
    monkeypatch.delattr(cpu, "hwqat_solver_kernels")
    found = run("qat")
    assert found.losses == expected.losses
    assert "fake offers no kernel that hwqat calls, so the reference runs." in found.report.plan.notes


@pytest.mark.parametrize("recipe", ["qat", "qat-lora"])
@pytest.mark.parametrize("scheme", ["w4a8", "w8a8"])
@pytest.mark.harmless_patches
@pytest.mark.own_stages
def test_the_int8_backward_pass_follows_the_exact_one(run, calls, recipe, scheme):
    settings = f"quant.scheme={scheme}", "quant.init=rtn", "objective=labels", "train.steps=8"
    exact = run(recipe, *settings)
    assert not calls["int8_input_gradient"]
    rounded = run(recipe, *settings, "quant.backward=int8")
    assert calls["int8_input_gradient"]
    assert calls["int8_weight_gradient"] == (8 * LAYERS if recipe == "qat" else 0)
    assert rounded.losses[0] == exact.losses[0]
    assert rounded.metrics[0]["grad_norm"] == pytest.approx(exact.metrics[0]["grad_norm"], rel=0.01)
    assert rounded.losses == pytest.approx(exact.losses, rel=0.02)
    assert rounded.losses != exact.losses


def test_an_int8_run_resumes_to_the_same_weights(run, tmp_path):
    settings = "quant.backward=int8", "optimizer.schedule=constant", "optimizer.warmup_steps=0"
    whole = run("qat", *settings, "train.steps=4")
    half = run("qat", *settings, "train.steps=2", "train.save_every=2")
    report = hwqat.run("qat", "cpu", half.folder / "config.yaml", overrides=["train.steps=4"], resume=True)
    assert report.plan.decisions["resume"] == "after step 2"
    assert whole.report.quality.shipped == "trained"
    torch.testing.assert_close(half.weights, whole.weights, rtol=0, atol=0)


def test_int8_applies_to_the_layers_that_allow_it_and_says_when_it_is_imitated(run):
    settings = (
        "quant.backward=int8",
        "quant.layers=down_proj=w8a16",
        "quant.kernels=reference",
        "quant.init=rtn",
    )
    plan = run("qat", *settings).report.plan
    assert plan.decisions["backward"].startswith("int8, in 12 of 14")
    assert any("imitated in float" in note for note in plan.notes)


@pytest.mark.parametrize("setting", ["quant.scheme=w4a16", "quant.scheme=fp8", "quant.symmetric=false"])
def test_int8_is_refused_where_no_layer_allows_it(run, setting):
    with pytest.raises(hwqat.UserError, match="int8 needs layers in w4a8 or w8a8"):
        run("qat", "quant.backward=int8", setting, dry_run=True)
