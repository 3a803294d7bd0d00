import json
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings

import hwqat
from hwqat_conformance.haste import hasten

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
hasten()


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    from hwqat.testing import make_assets

    return make_assets(tmp_path_factory.mktemp("assets"))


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
def run(assets, tmp_path):
    """Run a recipe's example on the CPU, with KEY=VALUE overrides."""
    from hwqat.recipe import find_recipe

    numbers = count()

    def run(recipe, *overrides, **options):
        folder = tmp_path / f"run{next(numbers)}"
        config = find_recipe(recipe).example(assets) | {"output_dir": folder}
        return Finished(hwqat.run(recipe, "cpu", config, overrides=overrides, **options), folder)

    return run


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
def trained(monkeypatch):
    """The module that the latest run trained."""
    from hwqat.train.trainer import Trainer

    modules, step = [], Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda self, n: (modules.append(self.model.module), step(self, n))[1]
    )
    return lambda: modules[-1].eval()
