"""The plan for the disk, and a disk that fills up all the same."""

import errno
import shutil

import pytest

import hwqat
from hwqat.output.atomic import files_in
from hwqat.output.ledger import Ledger
from hwqat.pipeline import training
from hwqat.planning.disk import DiskPlan
from hwqat.train import trainer

pytestmark = pytest.mark.harmless_patches


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def with_free(monkeypatch, free):
    usage = shutil.disk_usage("/")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("full", "train.steps=4 train.save_every=1"),
        ("qat", "train.steps=1"),
    ],
)
def test_the_plan_counts_the_fullest_that_the_folder_gets(run, monkeypatch, recipe, settings):
    sizes, plans, change = [], [], Ledger.change

    def measuring(ledger, *arguments, **options):
        sizes.append(sum(path.stat().st_size for path in files_in(ledger.folder)))
        change(ledger, *arguments, **options)

    monkeypatch.setattr(Ledger, "change", measuring)
    monkeypatch.setattr(DiskPlan, "check", lambda plan: plans.append(plan))
    run(recipe, *settings.split())
    assert max(sizes) < sum(plans[0].parts.values()) < 2 * max(sizes)


def test_a_disk_without_room_for_the_checkpoint_refuses_the_run_and_names_the_way_out(
    run, monkeypatch, tmp_path
):
    with_free(monkeypatch, 1_200_000)
    with pytest.raises(hwqat.RunError, match=r"(?s)checkpoints 1\.\d MB.*train.save_every=0"):
        run("full")
    assert not list(tmp_path.iterdir())
    assert any("too full" in note for note in run("full", dry_run=True).report.plan.notes)
    assert run("full", "train.save_every=0", "train.steps=1").weights


@pytest.mark.parametrize("fault", ["it fails", "it would take the result's room"])
def test_the_last_checkpoint_never_costs_the_model(run, monkeypatch, fault):
    write = trainer.write_snapshot

    def filling(folder, *arguments):
        write(folder, *arguments)
        if "step_2" in folder.name:
            no_space() if fault == "it fails" else with_free(monkeypatch, 1000)

    monkeypatch.setattr(trainer, "write_snapshot", filling)
    done = run("full", "train.steps=2", "train.save_every=1")
    assert done.weights
    assert any("step_2" in note and "goes on without it" in note for note in done.report.plan.notes)
    assert [path.name for path in (done.folder / "checkpoints").iterdir()] == ["step_1"]
    again = run("full", "train.steps=2", "train.save_every=1", f"output_dir={done.folder}", resume=True)
    assert again.report.speed == done.report.speed


def test_a_model_that_cannot_be_saved_leaves_a_checkpoint_of_all_its_steps(run, monkeypatch):
    monkeypatch.setattr(training, "_save", no_space)
    with pytest.raises(hwqat.RunError, match="step_2 is intact"):
        run("full", "train.steps=2")
