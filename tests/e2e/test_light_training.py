"""Training without the teacher, and without float weights."""

import re

import pytest
import torch
from transformers import LlamaConfig

import hwqat
from hwqat.pipeline import job
from hwqat.recipe import find_recipe
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import read_weights
from hwqat.testing import make_model
from hwqat.train.trainer import Trainer

pytestmark = [pytest.mark.harmless_patches, pytest.mark.no_checkpoints]

SCALES, STORED = "quant.learn=scales", "train.teacher_top_k=8"


@pytest.fixture(autouse=True)
def ships_the_last(monkeypatch):
    monkeypatch.setattr(job, "best", lambda models: list(models)[-1])


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [("qat", ["data.packed=true", "quant.scheme=w4a16"]), ("distill", [])],
)
def test_storing_every_token_is_the_same_as_keeping_the_teacher(run, monkeypatch, recipe, settings):
    settings = *settings, "train.eval_every=2"
    kept, step, teachers = run(recipe, *settings), Trainer.step, []
    monkeypatch.setattr(Trainer, "step", lambda self, n: (teachers.append(self.frozen), step(self, n))[1])
    stored = run(recipe, *settings, "train.teacher_top_k=1000")
    assert teachers == [None] * 3
    assert stored.losses == pytest.approx(kept.losses, rel=2e-3)
    assert stored.metrics[-1]["val_loss"] == pytest.approx(kept.metrics[-1]["val_loss"], rel=2e-3)


@pytest.mark.parametrize(
    ("family", "scheme"), [("llama", "w4a8"), ("llama", "q4_1"), ("llama", "fp8"), ("gpt2", "w3a16")]
)
def test_learning_scales_keeps_calibrations_codes_and_holds_no_float_weight(
    run, trained, tmp_path, family, scheme
):
    settings = f"model={make_model(tmp_path / 'model', family)}", f"quant.scheme={scheme}", "train.steps=2"
    whole, unfixed = run("qat", *settings, "optimizer.lr=0"), trained()
    done = run("qat", *settings, SCALES)
    assert done.losses[0] == pytest.approx(whole.losses[0], rel=1e-4)
    before, after = (read_weights(ModelSource(one.model)) for one in (whole, done))
    for name in after.assignment.of_role("linear"):
        layers = unfixed.get_submodule(name), trained().get_submodule(name)
        old, new = (layer.quantized(layer.weight) for layer in layers)
        assert torch.equal(old.codes, new.codes)
        assert not torch.equal(old.scales, new.scales)
        assert torch.equal(after.floats(f"{name}.weight", torch.float32), layers[1].weight)
        assert all(one.nbytes < 2 * new.codes.numel() for one in layers[1].parameters())
    norm = next(key for key in after.spec.structure.keys if re.search(r"(norm|ln_1)\.weight", key))
    assert not torch.equal(before.load(norm), after.load(norm))


def test_both_resume_bit_for_bit_in_a_later_epoch(assets, tmp_path):
    config = find_recipe("qat").example(assets) | {"train.save_every": 1, "optimizer.schedule": "constant"}
    config |= {"train.batch_size": 16, "optimizer.warmup_steps": 0}

    def weights(folder, steps, **options):
        own = config | {"output_dir": tmp_path / folder, "train.steps": steps}
        hwqat.run("qat", "cpu", own, overrides=[SCALES, STORED], **options)
        return (tmp_path / folder / "model/model.safetensors").read_bytes()

    assert weights("broken", 2) != weights("broken", 6, resume=True) == weights("whole", 6)


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        ("qat", [SCALES, "quant.init=rtn"], "rounding to nearest"),
        ("qat-lora", [SCALES], "adapters"),
        ("qat", [STORED, "objective=labels"], "does not distill"),
        ("distill", [SCALES], "without a quant.scheme"),
    ],
)
def test_what_cannot_work_is_refused(run, recipe, settings, cause):
    with pytest.raises(hwqat.UserError, match=cause):
        run(recipe, *settings, dry_run=True)


@pytest.mark.default_tokens
def test_a_run_takes_the_best_method_that_fits_and_none_whose_key_the_user_set(run, tmp_path):
    LlamaConfig(dtype="bfloat16").save_pretrained(tmp_path / "7b")

    def taken(*overrides):
        notes = run("qat", f"model={tmp_path / '7b'}", *overrides, dry_run=True).report.plan.notes
        return set(re.findall(r"quant.learn=scales|teacher_top_k", " ".join(notes)))

    assert taken("max_memory=200GB") == set()
    assert taken("max_memory=100GB") == {"teacher_top_k"}
    assert taken("max_memory=60GB") == {SCALES}
    assert taken("max_memory=16GB") == {SCALES, "teacher_top_k"}
    with pytest.raises(
        hwqat.UserError, match=r"With quant.learn=scales train.teacher_top_k=64 it needs about"
    ):
        taken("max_memory=60GB", "quant.learn=weights")
