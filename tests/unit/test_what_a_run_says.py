"""The progress lines, the summary and the report's page."""

import shutil
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pytest

from hwqat import terminal
from hwqat.cli.summary import print_summary
from hwqat.errors import UserError
from hwqat.output.pages import report_page
from hwqat.output.report_files import read_report
from hwqat.sources.reading import reading

FROZEN = Path(__file__).parents[1] / "frozen/releases/0.2.0/qat"


def test_a_slow_first_unit_does_not_set_the_time_left(monkeypatch, capsys):
    clock = accumulate([0, 60, *[10] * 9])
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with terminal.progress("Writing", 10) as advance:
        for _ in range(3):
            advance("")
    assert capsys.readouterr().err.splitlines() == ["Writing 1/10", "Writing 3/10  0:01:10 left"]


def test_a_model_has_one_size_and_what_may_be_deleted_is_named(tmp_path, capsys):
    folder = shutil.copytree(FROZEN, tmp_path / "run")
    (folder / "checkpoints/best.pt").write_text("the user's")
    report = read_report(folder / "report.json")
    target = report.target.model_copy(update={"bytes": 90_900_000})
    result = report.quality.result.model_copy(update={"bytes": 89_000_000})
    quality = report.quality.model_copy(update={"result": result})
    report = report.model_copy(update={"model": str(folder / "model"), "target": target, "quality": quality})
    print_summary(report)
    for text in (summary := capsys.readouterr().out), report_page(report, None):
        assert "90.9 MB" in text
        assert "89.0" not in text
    (step,) = folder.glob("checkpoints/step_*")
    assert summary.endswith(f"may be deleted: {step}\n")


def test_a_librarys_error_is_quoted_to_the_end_of_its_sentence():
    with pytest.raises(UserError, match=r"one of: \(1\) this, \(2\) that\.$"), reading("tokenizer", "m"):
        raise ValueError("It needs one of: \n(1) this, \n(2) that. \nHere is more.")
