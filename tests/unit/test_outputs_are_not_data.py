"""What hwqat writes is never read as data, wherever the output folder lies."""

from pathlib import Path

import pytest

from hwqat.data.outputs import writing_to
from hwqat.data.readers import DataSource
from hwqat.output.ledger import Ledger
from hwqat.output.report import PlanRecord, Report

WRITTEN = "metrics.jsonl", "checkpoints/step_2/manifest.json", "model/merges.txt", "model.kept/vocab.json"


def put(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"text": "a"}\n')


def read(spec, output=None):
    notes = []
    with writing_to(output and Path(output)):
        return [part.name for part in DataSource.parse(spec).parts("train", notes.append)], notes


@pytest.fixture(autouse=True)
def _rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put("data/rows.jsonl")


@pytest.mark.parametrize("output", ["data/out", "data", "data/../data/a/b"])
@pytest.mark.parametrize("spec", ["data", "data/**/*.json*", "data/*"])
def test_the_runs_own_files_are_passed_over_and_named(spec, output):
    put(*(f"{output}/{name}" for name in WRITTEN))
    files, notes = read(spec, output)
    assert files == ["data/rows.jsonl"]
    assert "metrics.jsonl" in notes[0]


def test_the_output_folder_is_left_out_whole_unless_the_data_is_named_inside_it():
    put("data/out/more.jsonl", "data/out/metrics.jsonl")
    assert read("data", "data/out")[0] == ["data/rows.jsonl"]
    assert read("data/out/*.jsonl", "data/out")[0] == ["data/out/more.jsonl"]


def test_what_other_runs_exports_and_evaluations_wrote_is_passed_over():
    put(*(f"data/run/{name}" for name in WRITTEN), "new/tokenizer.json", "data/run/theirs.jsonl")
    Ledger(Path("data/run")).change()
    Path("data/export").mkdir()
    Ledger(Path("data/export")).change(
        {Path("new").rename("data/export/.new") / "tokenizer.json": "tokenizer.json"}
    )
    report = Report(recipe="eval", backend="cpu", plan=PlanRecord(decisions={}, notes=[]))
    Path("data/report-eval-1.json").write_text(report.model_dump_json())
    assert read("data")[0] == ["data/rows.jsonl", "data/run/theirs.jsonl"]
