import gc
import json
import os
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from hypothesis import settings

import hwqat
from hwqat.cli.main import main
from hwqat_conformance import launch
from hwqat_conformance.haste import hasten
from warm_python import run_warm

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
hasten()
FEW_TOKENS = {"MIN_TOKENS": 256, "MIN_TOKENS_IF_SMALL": 256, "TOKENS_PER_INPUT": 1}


def pytest_collection_finish():
    gc.freeze()  # the libraries, which are now imported, and would slow each collection and the exit


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    from hwqat.testing import make_assets

    return make_assets(tmp_path_factory.mktemp("assets"))


@pytest.fixture(scope="session")
def stage_folder(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    (folder := (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "stages").mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def _shared_work(request, stage_folder):
    """A test that patches anything might change what is computed, so it does all the work itself."""
    from hwqat_conformance.remembered import remember_models, remember_trials
    from shared_stages import share_stages

    marked = request.node.get_closest_marker
    with pytest.MonkeyPatch.context() as patch:
        if "monkeypatch" not in request.fixturenames or marked("harmless_patches"):
            remember_models(patch)
            if request.path.parent.name == "e2e":
                remember_trials(patch)
            if not marked("own_stages"):
                share_stages(patch, stage_folder)
        yield


@pytest.fixture(autouse=True)
def _few_calibration_tokens(request):
    """The default number suits models a thousand times the size of ours."""
    takes_default = any(map(request.node.get_closest_marker, ("default_tokens", "runtimes")))
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name == "e2e" and not takes_default:
            for name, value in FEW_TOKENS.items():
                patch.setattr(f"hwqat.targets.quant_plan.{name}", value)
        yield


class Finished:
    def __init__(self, report, folder):
        self.report = report
        self.folder = Path(folder)
        self.model = str(self.folder / "model")

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def losses(self):
        return [row["loss"] for row in self.metrics]

    @property
    def weights(self):
        from safetensors.torch import load_file

        return load_file(self.folder / "model/model.safetensors")


@pytest.fixture
def run(assets, tmp_path, request):
    """Run a recipe's example on the CPU, with KEY=VALUE overrides."""
    from hwqat.recipe import find_recipe

    numbers = count()

    def run(recipe, *overrides, **options):
        folder = tmp_path / f"run{next(numbers)}"
        config = find_recipe(recipe).example(assets) | {"output_dir": folder}
        if "train.steps" in config and request.node.get_closest_marker("no_checkpoints"):
            config |= {"train.save_every": 0}
        return Finished(hwqat.run(recipe, "cpu", config, overrides=overrides, **options), folder)

    return run


@pytest.fixture
def ships_trained():
    """Make runs ship the trained model even if it is worse, for tests that look at what training did."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hwqat.pipeline.verdict.TRAINING_SLACK", float("inf"))
        yield


@pytest.fixture
def own_task(tmp_path):
    """Write an lm-eval task named mine, the perplexity of one text, and return its folder."""

    def own_task(text):
        (tmp_path / "tasks").mkdir()
        (tmp_path / "doc.jsonl").write_text(json.dumps({"text": text}))
        task = {
            "task": "mine",
            "dataset_path": "json",
            "dataset_kwargs": {
                "data_files": {"test": str(tmp_path / "doc.jsonl")},
                "cache_dir": str(tmp_path / "cache"),
            },
            "test_split": "test",
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "metric_list": [{"metric": "byte_perplexity"}],
        }
        (tmp_path / "tasks/mine.yaml").write_text(json.dumps(task))
        return tmp_path / "tasks"

    return own_task


@pytest.fixture
def trained():
    """The module that the latest run trained."""
    from hwqat.train.trainer import Trainer

    modules, step = [], Trainer.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, n: (modules.append(self.model.module), step(self, n))[1])
        yield lambda: modules[-1].eval()


@pytest.fixture
def check_backends(tmp_path):
    """Run `hwqat backends check` with a folder on the path. Return that, and each backend's results."""

    def check(folder, *arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            patch.setattr(launch, "subprocess", SimpleNamespace(run=run_warm))
            command = ["backends", "check", "--json", str(tmp_path / "out.json"), "--jobs=1", *arguments]
            result = CliRunner().invoke(main, command)
        return result, json.loads((tmp_path / "out.json").read_text())["backends"]

    return check
