"""The two promises: what a release stored still opens, and what was written against it still runs."""

import inspect
import json
import os
import pkgutil
import runpy
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

import hwqat
from hwqat.backend import hookspecs
from hwqat.cli.main import main
from hwqat.config.loading import fields
from hwqat.output.report import Report
from hwqat.recipe import find_recipe
from warm_python import run_warm

pytestmark = [
    pytest.mark.arithmetic,
    pytest.mark.default_tokens,
    pytest.mark.harmless_patches,
    pytest.mark.own_stages,
]

FROZEN = Path(__file__).parents[1] / "frozen"
RELEASES = {"0.1.0": ("qat", "qat-lora", "full"), "0.2.0": ("qat", "qat-lora")}
RUNS = [(release, recipe) for release in RELEASES for recipe in RELEASES[release]]
FREEZING = runpy.run_path(str(FROZEN / "freeze_release.py"))


@pytest.fixture
def release():
    return "0.1.0"


@pytest.fixture(autouse=True)
def _inside_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN / "releases" / release, tmp_path / "release"))
    monkeypatch.setenv("CXX", "none")  # so that torchao's step is not compiled


def read(name):
    return json.loads(Path(name).read_text())


def losses(recipe):
    return [json.loads(line)["loss"] for line in Path(recipe, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("release", "recipe"), RUNS)
def test_a_model_has_the_perplexity_that_was_reported(recipe):
    reported = Report.model_validate(read(f"{recipe}/report.json")).quality.result.perplexity
    data = {"eval": "text.txt", "max_seq_len": 16, "max_eval_tokens": 32}
    found = hwqat.run("eval", "cpu", {"model": recipe, "dtype": "fp32", "data": data})
    assert found.quality.result.perplexity == pytest.approx(reported, rel=2e-3)


@pytest.mark.parametrize("release", RELEASES)
def test_exports_have_the_tensors_that_the_release_gave():
    for name, expected in read("exports.json").items():
        recipe, kind = name.split()
        result = CliRunner().invoke(
            main, ["export", recipe, f"--format={kind}", "--output", path := name.replace("/", " ")]
        )
        assert result.exit_code == 0, result.output
        assert FREEZING["digest"](Path(path)) == expected, name


@pytest.mark.parametrize(("release", "recipe"), RUNS)
def test_a_checkpoint_resumes_to_the_losses_that_were_logged(release, recipe, capsys):
    logged, before = losses(recipe), read(f"{recipe}/report.json")["quality"]
    report = hwqat.run(recipe, "cpu", f"{recipe}/config.yaml", resume=True)
    assert report.plan.decisions["resume"] == "after step 2"
    # On another CPU some activations take other codes, which shows in a KL as small as this one.
    same = 3 if (release, recipe) == ("0.1.0", "qat") else 4  # after that, its scales learn by today's method
    assert losses(recipe)[:same] == pytest.approx(logged[:same], rel=0.02 if recipe == "qat" else 1e-3)
    assert losses(recipe) == pytest.approx(logged, rel=0.1)
    perplexity = pytest.approx(before["result"]["perplexity"], rel=0.01 if same == 4 else 0.02)
    assert report.quality.result.perplexity == perplexity
    said = capsys.readouterr().err
    assert "Writing 1" not in said  # the stored text serves
    if release != "0.1.0" and recipe == "qat":  # and so does the calibrated model, which it may ship
        assert "Calibrating" not in said
        assert report.quality.calibrated.kl == pytest.approx(before["calibrated"]["kl"], rel=1e-3)


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_run_resumes_by_its_own_command_line_and_can_then_be_made_longer():
    given = read("qat/checkpoints/step_2/manifest.json")["record"]["allotment"]["schemes"]
    command = [
        "run",
        "qat",
        *FREEZING["COMMON"].split(),
        *FREEZING["RUNS"]["qat"][0].split(),
        "output_dir=qat",
        "--resume",
    ]
    for steps in 4, 6:
        result = CliRunner().invoke(main, [*command, f"train.steps={steps}"])
        assert result.exit_code == 0, result.output
    assert len(losses("qat")) == 6
    assert read("qat/checkpoints/step_6/manifest.json")["record"]["allocation"]["schemes"] == given


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_trainers_checkpoint_resumes_to_the_losses_that_were_logged():
    assert FREEZING["train_with_the_library"]("library/checkpoint-2") == pytest.approx(
        read("library/losses.json"), rel=1e-3
    )
    assert not list(Path("library/model").glob("*.yours"))
    assert not Path("library/model/.hwqat-files.json").exists()


def test_a_program_of_the_release_runs_on_a_backend_that_it_scaffolded():
    project = tomllib.loads(Path("backend/pyproject.toml").read_text())["project"]
    (info := Path("backend/hwqat_pinned-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: hwqat-pinned\nVersion: 1\n")
    groups = project["entry-points"].items()
    (info / "entry_points.txt").write_text(
        "".join(f"[{name}]\npinned = {to['pinned']}\n" for name, to in groups)
    )
    environment = os.environ | {"PYTHONPATH": str(info.parent.resolve()), "HWQAT_SIMULATE": "pinned"}
    done = run_warm([sys.executable, "program.py"], environment)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == read("program.json")


@pytest.mark.parametrize("release", RELEASES)
def test_no_public_name_hook_flag_key_or_field_has_gone():
    public = read("public.json")
    for name, parameters in public["names"].items():
        found = pkgutil.resolve_name(name)
        assert not parameters or list(inspect.signature(found).parameters)[: len(parameters)] == parameters
    for name, parameters in public["hooks"].items():
        assert set(parameters) <= inspect.signature(getattr(hookspecs, name)).parameters.keys()
    for words, flags in public["commands"].items():
        command = main
        for word in words.split()[1:]:
            command = command.commands[word]
        assert set(flags) <= {flag for option in command.params for flag in option.opts}
    for recipe, keys in public["keys"].items():
        assert set(keys) <= dict(fields(find_recipe(recipe).config)).keys()
    assert set(public["report"]["Report"]) <= dict(fields(Report)).keys()


def test_a_checkpoint_resumes_though_its_data_is_now_read_otherwise():
    for path in Path("full/checkpoints").glob("*/manifest.json"):
        manifest = read(path)
        manifest["record"]["run"]["inputs"]["data.train"] += 1
        path.write_text(json.dumps(manifest))
    plan = hwqat.run("full", "cpu", "full/config.yaml", resume=True).plan
    assert plan.decisions["resume"] == "after step 2"
    assert any("data.train gives other tokens" in note for note in plan.notes)
