"""A list in `quant.size` or `quant.bits`."""

import signal

import pytest

import hwqat
from e2e.test_pages import Page
from e2e.test_resume import Run, during
from hwqat.budget import allocation
from hwqat.calibration import calibration_set
from hwqat.cli.summary import print_summary
from hwqat.config.loading import load_config
from hwqat.pipeline import measuring, quantizing
from hwqat.recipe import Quantization, find_recipe
from hwqat.targets.gguf.file import GgufFile

pytestmark = [pytest.mark.harmless_patches, pytest.mark.own_stages]

COUNTED = (
    (measuring, "write_self_text"),
    (measuring, "score_float"),
    (calibration_set, "measure_sensitivity"),
    (allocation, "estimate_losses"),
    (quantizing.calibration, "calibrate"),
)


@pytest.fixture
def calls(monkeypatch):
    """The names of the costly functions, as they are called."""
    found = []
    for module, name in COUNTED:
        plain = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *given, f=plain, name=name: (found.append(name), f(*given))[1]
        )
    return found


@pytest.fixture
def runs(assets, tmp_path, monkeypatch):
    monkeypatch.setattr(GgufFile, "missing_runtime", lambda _: "It is left out of this test.")

    def runs(recipe, name, **settings):
        config = find_recipe(recipe).example(assets) | {"quant.scheme": "q4_k_m", "target": "llama.cpp"}
        return Run(recipe, config | settings, tmp_path / name)

    return runs


def published(run):
    return {path.name.split("-")[1]: path for path in sorted(run.folder.glob("publish/*.gguf"))}


def test_sizes_share_their_first_stages_and_each_has_the_bytes_of_its_own_run(runs, calls, capsys):
    several, alone = (runs("quantize", name, **{"data.train": "self"}) for name in ("several", "alone"))
    report = several.start("quant.size=[80kB,70kB]")
    once = ["write_self_text", "score_float", "measure_sensitivity", "estimate_losses"]
    assert calls == [*once, "calibrate", "calibrate"]
    own = alone.start("quant.size=80kB")
    assert list(report.sizes) == list(published(several)) == ["0.07MB", "0.08MB"]
    assert published(several)["0.08MB"].samefile(several.folder / "0.08MB/model.gguf")
    assert published(several)["0.08MB"].read_bytes() == (alone.folder / "model.gguf").read_bytes()
    assert report.sizes["0.08MB"].quality == own.quality
    print_summary(report)
    page = (several.folder / "report.html").read_text()
    for text in capsys.readouterr().out, Page(page).text, (several.folder / "publish/README.md").read_text():
        assert all(f"{one.quality.result.kl:.4f}" in text for one in report.sizes.values())
    assert page.count('<circle class="solid"') == 2 + 1  # and the legend's
    with pytest.raises(hwqat.UserError, match=r"several sizes. Give one of them: .*0.07MB, .*0.08MB"):
        hwqat.export(several.folder, "gguf", several.folder / "mine.gguf")

    calls.clear()
    with pytest.raises(hwqat.UserError, match="Pass --resume"):
        several.start("quant.size=[70kB,80kB,90kB]")
    with pytest.raises(hwqat.UserError, match="seed was 0"):
        several.start("quant.size=[70kB,80kB,90kB]", "seed=1", resume=True)
    longer = several.start("quant.size=[70kB,90kB]", resume=True)
    assert calls == ["calibrate"]
    assert list(longer.sizes) == list(published(several)) == ["0.07MB", "0.09MB"]
    assert longer.sizes["0.07MB"] == report.sizes["0.07MB"]
    assert (several.folder / "0.08MB/model.gguf").exists()
    assert "not reported or published: 0.08MB" in " ".join(longer.plan.notes)

    calls.clear()
    several.start("quant.size=[70kB,90kB]", overwrite=True)
    assert calls == [*once, "calibrate", "calibrate"]


def test_a_finished_run_with_one_size_gains_another(runs, calls):
    run = runs("qat", "out")
    first, before = run.start("quant.bits=6"), (run.folder / "model.gguf").read_bytes()
    (run.folder / "model/mine.txt").write_text("mine")
    with pytest.raises(hwqat.UserError, match="the list must have its size"):
        run.start("quant.bits=[7,7.5]", resume=True)
    run.start("quant.bits=[6,7.5]", resume=True, dry_run=True)
    assert (run.folder / "model.gguf").exists()
    calls.clear()
    report = run.start("quant.bits=[6,7.5]", resume=True)
    assert calls.count("calibrate") == 1
    assert report.sizes["6bpw"].quality == first.quality
    assert report.sizes["6bpw"].model == str(run.folder / "6bpw/model")
    assert list(published(run)) == ["6bpw", "7.5bpw"]
    assert (run.folder / "6bpw/model.gguf").read_bytes() == before
    assert not (run.folder / "model.gguf").exists()
    assert (run.folder / "model/mine.txt").read_text() == "mine"
    assert {
        one.speed.steps
        for one in run.start("quant.bits=[6,7.5]", "train.steps=4", resume=True).sizes.values()
    } == {4}


def test_a_run_that_is_stopped_in_its_second_size_keeps_the_first_and_ends_as_an_unbroken_one(runs, calls):
    stopped, alone = runs("qat", "stopped"), runs("qat", "alone")

    def stop():
        if (stopped.folder / "6bpw/model.gguf").exists():
            signal.raise_signal(signal.SIGTERM)

    with during(2, stop), pytest.raises(KeyboardInterrupt):
        stopped.start("quant.bits=[6,7]")
    calls.clear()
    stopped.start("quant.bits=[6,7]", resume=True)
    assert calls == []
    alone.start("quant.bits=7")
    assert (stopped.folder / "7bpw/model.gguf").read_bytes() == (alone.folder / "model.gguf").read_bytes()


def test_a_size_that_cannot_be_met_is_refused_before_any_is_made(runs):
    with pytest.raises(hwqat.UserError, match="cannot be met"):
        (run := runs("quantize", "out")).start("quant.size=[80kB,20kB]")
    assert not run.folder.exists()


@pytest.mark.parametrize(
    ("written", "read"), [("[90MB]", 90_000_000), ("[2GB, 90MB, 2000MB]", [90_000_000, 2_000_000_000])]
)
def test_a_list_is_sorted_and_one_of_a_single_size_is_that_size(written, read):
    assert load_config(Quantization, {"scheme": "q4_0"}, [f"size={written}"]).size == read


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("size=[]", "list of up to 16"),
        ("size=[[1GB]]", "list of up to 16"),
        ("size=[1GB,null]", "list of up to 16"),
        ("size=[75,90MB]", "needs a unit"),
        ("size=75MB,90MB", r"\[75MB,90MB\]"),
        ("bits=[4,0]", "greater than 0"),
        (f"bits={list(range(1, 18))}", "list of up to 16"),
    ],
)
def test_a_bad_list_is_refused(setting, cause):
    with pytest.raises(hwqat.UserError, match=cause):
        load_config(Quantization, {"scheme": "q4_0"}, [setting])
