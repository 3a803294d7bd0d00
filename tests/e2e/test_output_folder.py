"""Nothing in an output folder is lost: neither the user's files nor the last good model."""

import io
import os
import shutil
import signal
import stat
import sys
from contextlib import redirect_stderr, suppress
from itertools import count

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import hwqat
from e2e.test_resume import Run, during
from hwqat.output.ledger import Ledger
from hwqat.pipeline import measuring
from hwqat.recipe import find_recipe
from hwqat.targets.float_folder import FloatFolder

THEIRS = (
    *("notes.txt", "replaced/data.jsonl", "checkpoints/step_100/state.pt", "checkpoints/best.pt"),
    *("model/model.gguf", "model/README.md", "report.html", "metrics.jsonl", "config.yaml"),
    *("tensorboard/theirs.log", "export/.git/HEAD", "export/LICENSE"),
)
CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(path, text="theirs"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def remove_ledger(folder):
    for path in folder.glob(".hwqat.*"):
        path.unlink()


def small_run(assets, folder):
    short = {"train.steps": 2, "train.save_every": 1, "data.max_seq_len": 24, "data.max_eval_tokens": 24}
    return Run("full", find_recipe("full").example(assets) | short | {"data.train": assets.text}, folder)


@pytest.fixture
def one(assets, tmp_path):
    return small_run(assets, tmp_path / "run")


@pytest.fixture(scope="module")
def finished(assets, tmp_path_factory):
    """A finished run's folder, for each seed."""
    runs = [small_run(assets, tmp_path_factory.mktemp("finished")) for _ in range(2)]
    for seed, run in enumerate(runs):
        run.start(f"seed={seed}")
    return [run.folder for run in runs]


def killed(action, folder, after):
    """In a child that dies, with no clean-up, once it has changed `folder` `after` times."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    changes = count()

    def watch(event, arguments):
        if event in CHANGES and str(folder) in str(arguments[0]) and next(changes) == after:
            os._exit(0)

    try:
        sys.addaudithook(watch)
        action()
    finally:
        os._exit(0)


starts = st.tuples(
    st.sampled_from(["overwrite", "resume", "run", "export"]),
    st.integers(0, 1),
    st.sampled_from([None, "diverge", "stop"]) | st.integers(0, 150),
)


@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(st.booleans(), st.lists(starts | st.sampled_from(THEIRS), min_size=4, max_size=7))
@example(True, ["model/README.md", ("overwrite", 1, "diverge"), ("overwrite", 1, 60), ("resume", 1, None)])
@example(True, [("export", 0, None), "export/.git/HEAD", ("export", 0, 3), ("export", 0, None)])
def test_no_sequence_of_runs_failures_and_kills_loses_anything(
    assets, finished, tmp_path_factory, is_finished, events
):
    folder = tmp_path_factory.mktemp("sequence") / "run"
    run, weights, theirs = small_run(assets, folder), folder / "model/model.safetensors", {}
    sound = [(one / "model/model.safetensors").read_bytes() for one in finished]
    if is_finished:
        shutil.copytree(finished[0], folder)
    for number, event in enumerate(events):
        if isinstance(event, str):
            put(folder / event, theirs.setdefault(event, f"only copy {number}"))
            continue
        (kind, seed, fate), good = event, weights.exists() and weights.read_bytes()

        def start(kind=kind, seed=seed, fate=fate):
            if kind == "export":
                return hwqat.export(folder / "model", "float", folder / "export", overwrite=True)
            rate = ["optimizer.lr=1e38"] * (fate == "diverge")
            return run.start(f"seed={seed}", *rate, overwrite=kind == "overwrite", resume=kind == "resume")

        may_change = isinstance(fate, int)
        stop = during(1 if fate == "stop" else 0, lambda: signal.raise_signal(signal.SIGTERM))
        with stop, suppress(hwqat.UserError, hwqat.RunError, KeyboardInterrupt):
            killed(start, folder, fate) if isinstance(fate, int) else start()
            may_change = True
        now, held = weights.exists() and weights.read_bytes(), contents(folder) if folder.exists() else {}
        assert now == good or (may_change and now in sound)
        for name, text in theirs.items():
            assert any(name in path and text.encode() in data for path, data in held.items()), name


def test_a_model_that_fails_its_check_never_replaces_the_good_one(one, monkeypatch):
    one.start()
    before = contents(one.folder / "model"), (one.folder / "report.json").read_bytes()

    def failing(*_, **__):
        raise hwqat.RunError("it does not load back")

    monkeypatch.setattr(measuring, "_scored", failing)
    for _ in range(2):
        with pytest.raises(hwqat.RunError):
            one.start("seed=1", overwrite=True)
    assert (contents(one.folder / "model"), (one.folder / "report.json").read_bytes()) == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "report.html", "model/mine.txt", "checkpoints/step_2/x"])
def test_a_users_file_where_the_run_would_write_is_refused_by_name(one, name):
    put(one.folder / name)
    with pytest.raises(hwqat.UserError, match=f"would replace .*{name.split('/')[0]}"):
        one.start(overwrite=True)
    assert (one.folder / name).read_text() == "theirs"


def test_overwriting_leaves_what_others_wrote_and_keeps_an_edit(one, capsys):
    theirs = "replaced/data.jsonl", "checkpoints/step_100/state.pt", "model/model.gguf"
    one.start()
    for name in *theirs, "model/README.md":
        put(one.folder / name)
    one.start("seed=1", overwrite=True)
    found = contents(one.folder)
    assert [found[name] for name in (*theirs, "model/README.md.yours")] == [b"theirs"] * 4
    assert "kept as README.md.yours" in capsys.readouterr().err


@pytest.mark.parametrize("has_ledger", [True, False])
def test_resuming_a_finished_run_changes_nothing(one, has_ledger):
    report = one.start()
    put(one.folder / "model/README.md")
    if not has_ledger:
        remove_ledger(one.folder)
    before = contents(one.folder)
    assert one.start(resume=True).quality == report.quality
    assert contents(one.folder) == before


def test_a_run_is_finished_without_its_card_but_not_with_its_weights_cut_short(one):
    one.start()
    (one.folder / "model/README.md").unlink()
    before = contents(one.folder)
    one.start(resume=True)
    assert contents(one.folder) == before
    os.truncate(one.folder / "model/model.safetensors", 100)
    one.start(resume=True)
    assert contents(one.folder)["model/model.safetensors"] == before["model/model.safetensors"]


def test_without_a_ledger_the_users_weights_are_told_from_the_runs(one):
    one.start()
    remove_ledger(one.folder)
    for name in "adapter/adapter_model.safetensors", "model/model.safetensors":
        put(one.folder / name)
    os.utime(one.folder / "adapter/adapter_model.safetensors", (0, 0))
    one.start("seed=1", overwrite=True)
    found = contents(one.folder)
    assert found["adapter/adapter_model.safetensors"] == found["model/model.safetensors.yours"] == b"theirs"


def test_a_run_never_replaces_the_base_that_its_adapter_names(run):
    base = run("full")
    adapter = run("lora", f"model={base.model}").folder / "adapter"
    with pytest.raises(hwqat.UserError, match="would overwrite the input base"):
        run("quantize", f"model={adapter}", f"output_dir={base.folder}", overwrite=True)


def test_an_export_keeps_what_the_user_added_or_edited(assets, tmp_path):
    hwqat.export(assets.teacher, "float", folder := tmp_path / "export")
    theirs = "chat_template.jinja", "vocab.json", "additional_chat_templates/mine.jinja"
    for name in theirs:
        put(folder / name)
    hwqat.export(assets.model, "float", folder, overwrite=True)
    kept = {name: data for name, data in contents(folder).items() if name.endswith(".yours")}
    assert kept == {f"{name}.yours": b"theirs" for name in theirs}


def test_an_edited_page_of_an_evaluation_is_kept(run):
    page = run("eval").folder / "report.html"
    page.write_text(edited := page.read_text() + "mine")
    os.utime(page, (later := page.stat().st_mtime + 1, later))
    run("eval", f"output_dir={page.parent}", overwrite=True)
    assert page.with_name("report.html.yours").read_text() == edited


def test_a_checkpoint_under_another_steps_name_is_refused(one):
    one.stop_in(1)
    shutil.copytree(one.folder / "checkpoints/step_1", one.folder / "checkpoints/step_1000")
    with pytest.raises(hwqat.UserError, match="step_1000 holds step 1"):
        one.start(resume=True)


@pytest.mark.parametrize("name", ["loop", "~no-such-user/out"])
def test_a_path_that_leads_nowhere_is_a_message(run, assets, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    os.symlink("loop", "loop")
    with pytest.raises(hwqat.UserError, match=r"[Cc]annot (be used|use)"):
        run("full", f"output_dir={name}")
    with pytest.raises(hwqat.UserError, match="cannot be used"):
        hwqat.export(assets.model, "float", name)


def test_checkpoints_go_only_once_the_new_run_has_one(one):
    one.stop_in(1)
    before = contents(one.folder)
    with during(1, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        one.start("seed=1", overwrite=True)
    assert {
        name: data for name, data in contents(one.folder).items() if not name.startswith(".hwqat.")
    }.items() <= before.items()
    assert one.start(resume=True).plan.decisions["resume"] == "after step 1"


def test_a_hang_up_saves_and_stops(one, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    assert one.stop_in(1, "train.save_every=0", how=signal.SIGHUP).signal == signal.SIGHUP
    assert one.saved == ["step_1"]


def test_a_run_outlives_the_reader_of_its_progress(one):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as broken, redirect_stderr(broken):
        assert one.start().speed.steps == 2


def test_a_stopped_or_killed_export_leaves_nothing_behind(assets, tmp_path, monkeypatch):
    def export():
        hwqat.export(assets.model, "float", tmp_path / "out")

    with monkeypatch.context() as patch:
        patch.setattr(FloatFolder, "differences", lambda *_: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(KeyboardInterrupt):
            export()
        assert not list(tmp_path.iterdir())
        patch.setattr(FloatFolder, "differences", lambda *_: os._exit(0))
        killed(export, tmp_path, None)
    assert list(tmp_path.iterdir())
    export()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_damaged_line_of_metrics_costs_only_its_plot(one, capsys):
    one.stop_in(1)
    (one.folder / "metrics.jsonl").write_text("{broken\n")
    assert one.start(resume=True).speed.steps == 2
    assert "damaged lines" in capsys.readouterr().err


def test_the_weights_are_as_readable_as_the_config(finished):
    assert len({stat.S_IMODE(path.stat().st_mode) for path in (finished[0] / "model").iterdir()}) == 1


def test_a_ledger_cannot_name_a_file_outside_its_folder(tmp_path):
    put(tmp_path / "run/.hwqat.json", '{"format_version": 1, "state": {"files": {"../thesis": null}}}')
    assert Ledger(tmp_path / "run").state.files == {}


@pytest.mark.parametrize("recipe", ["full", "eval"])
def test_a_name_that_is_too_long_is_a_message(run, tmp_path, recipe):
    with pytest.raises(hwqat.UserError, match="name too long"):
        run(recipe, f"output_dir={tmp_path / ('x' * 300)}")
