"""Checkpoints, `--resume`, and the faults that make them needed, on one device."""

import errno
import json
import os
import resource
import runpy
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import hwqat
from hwqat.pipeline import measuring
from hwqat.recipe import find_recipe
from hwqat.testing import make_model
from hwqat.train import checkpoints
from hwqat.train.trainer import Trainer

pytestmark = [pytest.mark.harmless_patches, pytest.mark.own_stages]


class Run:
    """One output folder, and the settings that every start of its run shares."""

    def __init__(self, recipe, config, folder):
        self.recipe, self.config, self.folder = recipe, config | {"output_dir": folder}, folder

    def start(self, *overrides, **options):
        return hwqat.run(self.recipe, "cpu", self.config, overrides=overrides, **options)

    def stop_in(self, step, *overrides, how=signal.SIGTERM, **options):
        with during(step, lambda: signal.raise_signal(how)), pytest.raises(KeyboardInterrupt) as stopped:
            self.start(*overrides, **options)
        return stopped.value

    @property
    def saved(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())

    @property
    def steps(self):
        rows = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [(row["step"], row["loss"], row["lr"], row["tokens"]) for row in rows]

    @property
    def files(self):
        found = [*self.folder.glob("model/*"), *self.folder.glob("adapter/*")]
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in found}


@contextmanager
def during(step, event):
    """Make something happen as a step, counted from 1, begins."""
    plain = Trainer.step

    def eventful(trainer, number):
        if number + 1 == step:
            event()
        return plain(trainer, number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", eventful)
        yield


@pytest.fixture(scope="module")
def dropout_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("dropout"), attention_dropout=0.2)


@pytest.fixture
def new(assets, dropout_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "none")  # so that torchao's step is not compiled

    def new(recipe="full", settings="", name="run"):
        config = find_recipe(recipe).example(assets) | {"model": dropout_model, "train.steps": 6}
        return Run(recipe, config | dict(pair.split("=") for pair in settings.split()), tmp_path / name)

    return new


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("full", "train.batch_size=8"),  # three steps an epoch, so it stops inside the second
        ("full", "optimizer.name=adamw-8bit optimizer.in_backward=true"),
        ("full", "optimizer.name=adam-4bit"),
        ("full", "optimizer.name=adamw-fp8 dtype=bf16 train.master_weights=false"),
        ("full", "optimizer.name=sgd optimizer.momentum=0.9"),
        ("lora", "lora.dropout=0.3 lora.quantize_base=true"),
        ("dpo", "lora=null"),
        ("qat", "objective=labels quant.start_step=5"),
        ("qat-lora", "data.train=self data.max_seq_len=12 data.max_eval_tokens=24"),
    ],
)
def test_a_resumed_run_saves_the_unbroken_runs_bytes(new, monkeypatch, recipe, settings):
    unbroken, broken = new(recipe, settings, "unbroken"), new(recipe, settings)
    for run in unbroken, broken:
        run.config = {key: None if value == "null" else value for key, value in run.config.items()}
    expected = unbroken.start()
    broken.stop_in(4)
    monkeypatch.delattr(measuring, "write_self_text")
    monkeypatch.delattr(measuring, "score_float")  # the baselines and `self` data are not made again
    found = broken.start(resume=True)
    assert broken.steps == unbroken.steps
    assert broken.files == unbroken.files
    assert found.quality == expected.quality
    assert found.speed.tokens == expected.speed.tokens


def test_sigkill_at_random_moments_changes_nothing(tmp_path):
    soak = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/soak_resume.py"))["soak"]
    counts = soak(tmp_path, kills=4)
    assert counts.pop("finished with the same bytes") >= 1
    assert counts.total() == 4


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_step_and_saves_it(new, how):
    run, before = new(), signal.getsignal(how)
    assert run.stop_in(2, how=how).signal == how
    assert run.saved == ["step_2"]
    assert len(run.steps) == 2
    assert signal.getsignal(how) is before


def test_only_the_newest_checkpoints_are_kept(new):
    run = new(settings="train.steps=7 train.save_every=2 train.keep_last=3")
    run.start()
    assert run.saved == ["step_4", "step_6", "step_7"]


def test_a_long_run_saves_without_being_asked(new, monkeypatch):
    run = new(settings="train.keep_last=9")
    with during(5, lambda: monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)):
        run.start()
    assert run.saved == ["step_5", "step_6"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__0_0.distcp", lambda data: data[:1000]),
        ("__0_0.distcp", lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]),
        (".metadata", None),
        ("manifest.json", lambda data: data[:100]),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(new, name, damage):
    run = new(settings="train.save_every=3")
    run.start()
    steps, files, path = run.steps, run.files, run.folder / "checkpoints/step_6" / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with (run.folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    plan = run.start(resume=True).plan
    assert [note for note in plan.notes if str(path) in note]
    assert plan.decisions["resume"] == "after step 3"
    assert (run.steps, run.files) == (steps, files)
    assert run.saved == ["step_3", "step_6", "step_6.damaged"]


def test_a_run_never_starts_again_in_silence(new):
    run = new()
    run.stop_in(2)
    with pytest.raises(hwqat.UserError, match=r"unfinished run, saved at step 2\. Pass --resume"):
        run.start()
    manifest = run.folder / "checkpoints/step_2/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(hwqat.UserError, match="version 2; this hwqat reads version 1"):
        run.start(resume=True)
    manifest.unlink()
    with pytest.raises(hwqat.UserError, match="No checkpoint is whole"):
        run.start(resume=True)
    run.start(overwrite=True)
    assert run.saved == ["step_6"]


def test_a_change_that_would_alter_the_result_is_refused_by_name(new, assets, tmp_path):
    run = new("qat-lora")
    run.stop_in(2)
    before = (run.folder / "config.yaml").read_bytes()
    changes = (
        "optimizer.lr=0.1 seed=1 lora.rank=2 quant.start_step=1 train.batch_size=3 train.steps=5 dtype=bf16"
    )
    other_rows = tmp_path / "other.jsonl"
    other_rows.write_text(Path(assets.chat).read_text().replace("cat", "dog"))
    other_model = make_model(tmp_path / "other", attention_dropout=0.2, initializer_range=0.2)
    for change in *changes.split(), f"data.train={other_rows}", f"model={other_model}":
        with pytest.raises(hwqat.UserError, match=f"\n  {change.partition('=')[0]} "):
            run.start(change, resume=True)
    config = Path(shutil.copytree(run.config["model"], tmp_path / "edited"), "config.json")
    config.write_text(config.read_text().replace('"rope_theta": 10000', '"rope_theta": 500'))
    with pytest.raises(hwqat.UserError, match=r"model's config\.json does not hold"):
        run.start(f"model={config.parent}", resume=True)
    with pytest.raises(hwqat.UserError, match="a run of qat-lora, which lora cannot resume"):
        new("lora").start(resume=True)
    assert (run.folder / "config.yaml").read_bytes() == before
    assert run.saved == ["step_2"]


def test_inputs_may_move_and_savers_may_change(new, assets, dropout_model, tmp_path):
    unbroken, run = new(name="unbroken"), new()
    unbroken.start()
    run.stop_in(2)
    shutil.rmtree(run.folder / ".stages")  # only a cache
    model, data = shutil.copytree(dropout_model, tmp_path / "moved"), shutil.copy(assets.chat, tmp_path)
    run.start(f"model={model}", f"data.train={data}", "train.activation_checkpointing=true", resume=True)
    assert run.files["model/model.safetensors"] == unbroken.files["model/model.safetensors"]


def test_a_finished_run_can_be_made_longer(new):
    settings = "optimizer.schedule=constant data.train=self data.max_seq_len=8 data.max_eval_tokens=8"
    long, run = new("full", f"{settings} data.self_rows=6", "long"), new("full", settings)
    long.start()
    run.start("train.steps=3")
    run.start(resume=True)
    assert (run.steps, run.files) == (long.steps, long.files)


def test_a_full_disk_leaves_the_earlier_checkpoint(new):
    run, limits = (
        new(settings="train.save_every=2 train.keep_last=1"),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    try:
        with (
            during(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))),
            pytest.raises(hwqat.RunError, match=r"(?s)step_4, .*is full.*Free some.*step_2 is intact"),
        ):
            run.start()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.saved == ["step_2"]
    assert not list(run.folder.glob(".*.partial"))
    run.start(resume=True)
    assert [step for step, *_ in run.steps] == [1, 2, 3, 4, 5, 6]


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("event", "advice"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "Lower train.batch_size"),
        (
            raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")),
            "Lower train.batch_size",
        ),
        (raising(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))), "Free some space"),
    ],
)
def test_running_out_says_what_to_do(new, event, advice):
    run = new(settings="train.save_every=2")
    with during(3, event), pytest.raises(hwqat.RunError, match=f"{advice}.*step_2 is intact"):
        run.start()
    notes = run.start("train.batch_size=1", "train.grad_accum=2", resume=True).plan.notes
    assert [note for note in notes if "same 2 rows" in note]


def test_a_folder_in_use_refuses_a_second_run_and_is_not_harmed_by_eval(new, assets):
    run = new(settings="train.save_every=1")

    def intrude():
        before = {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()}
        for options in {}, {"overwrite": True}, {"resume": True}:
            with pytest.raises(hwqat.UserError, match="Another run is using"):
                run.start(**options)
        for recipe in "eval", "generate":
            Run(recipe, find_recipe(recipe).example(assets), run.folder).start(overwrite=True)
        assert {path: path.read_bytes() for path in before} == before

    with during(3, intrude):
        run.start()
    reports = {path.name: json.loads(path.read_text())["recipe"] for path in run.folder.glob("report*.json")}
    assert reports == {
        "report.json": "full",
        "report-eval-1.json": "eval",
        "report-generate-1.json": "generate",
    }


def test_no_run_overwrites_its_input_model(new):
    run = new(settings="train.steps=1")
    run.start()
    files = run.files
    for model, options in (run.folder, {"overwrite": True}), (run.folder / "model", {"resume": True}):
        with pytest.raises(hwqat.UserError, match="would overwrite the input model"):
            run.start(f"model={model}", **options)
    assert run.files == files


def test_a_checkpoint_of_a_wrappers_language_model_alone_resumes(assets, tmp_path):
    """The first release built only that, and so its names lack the wrapper's part."""
    config = assets.training(assets.text) | {"model": make_model(tmp_path / "m", "qwen3_5"), "train.steps": 3}
    unbroken, broken = (Run("full", config, tmp_path / name) for name in ("unbroken", "broken"))
    unbroken.start()
    save = torch.distributed.checkpoint.save

    def save_alone(tensors, **options):
        assert any(".language_model." in key for key in tensors)
        save({key.replace(".language_model.", "."): x for key, x in tensors.items()}, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed.checkpoint, "save", save_alone)
        broken.stop_in(1)
    manifest = broken.folder / "checkpoints/step_1/manifest.json"
    entries = json.loads(manifest.read_text().replace(f'"method": {checkpoints.METHOD}', '"method": 1'))
    manifest.write_text(json.dumps({key: entries[key] for key in entries.keys() - {"crc32"}}))
    assert any("towers in float" in note for note in broken.start(resume=True).plan.notes)
    assert (broken.steps, broken.files) == (unbroken.steps, unbroken.files)
