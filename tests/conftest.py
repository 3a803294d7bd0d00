import json
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings

import hwqat

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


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
