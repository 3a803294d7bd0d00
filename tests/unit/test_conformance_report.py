import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from hwqat import UserError
from hwqat.cli.backends import backends
from hwqat_conformance import expectations, matrix
from hwqat_conformance.results import Column, Result, Target

COLUMN = Column(
    Target("acme", simulated=True),
    (Result("recipes", "recipe[qat]", "failed", "wrong loss"), Result("hooks", "rng", "passed")),
)


def expecting(tmp_path, text, complete=True):
    (path := tmp_path / "known.txt").write_text(text)
    return expectations.apply(expectations.read(path), COLUMN, complete)


def test_a_listed_failure_is_excused_for_its_backend_only(tmp_path):
    column = expecting(tmp_path, "# known\n\nacme recipe[qat]  # old driver\n")
    assert column.passed
    assert (column.results[0].status, column.results[0].reason) == ("expected failure", "old driver")
    assert not expecting(tmp_path, "other recipe[qat]").passed


@pytest.mark.parametrize("check", ["rng", "gone"])
def test_an_entry_that_excuses_nothing_is_stale_and_fails(tmp_path, check):
    column = expecting(tmp_path, f"acme recipe[qat]\nacme {check}")
    assert [result.check for result in column.results if result.status == "stale"] == [check]
    assert not column.passed
    assert ElementTree.fromstring(matrix.as_junit([column])).find("testsuite").get("failures") == "1"


def test_an_entry_for_a_check_that_was_not_selected_is_not_stale(tmp_path):
    assert expecting(tmp_path, "acme recipe[qat]\nacme gone", complete=False).passed


def test_a_malformed_entry_is_named(tmp_path):
    with pytest.raises(UserError, match="line 2"):
        expecting(tmp_path, "\nrecipe[qat]")


def test_every_form_of_the_result_says_simulated(capsys):
    matrix.show([COLUMN])
    assert "acme (simulated): failed (recipe[qat]): wrong loss" in capsys.readouterr().out
    assert json.loads(matrix.as_json([COLUMN]))["backends"][0]["simulated"]
    assert 'name="acme (simulated)"' in matrix.as_junit([COLUMN])


def test_an_absent_backend_fails_only_if_it_was_named(monkeypatch):
    monkeypatch.setattr("hwqat_cuda.plugin.cuda.is_available", lambda: False)
    result = CliRunner().invoke(backends, ["check", "cuda"])
    assert result.exit_code == 1
    assert "cuda: unavailable: torch" in result.stdout
    absent = (Result("backend", "available", "unavailable"),)
    assert Column(Target("cuda", required=False, absence="no card"), absent).passed


@pytest.mark.parametrize(
    ("name", "cause"),
    [("Acme-1", "cannot name"), ("cpu", "taken"), ("gpu", "taken"), ("unused", "not an empty")],
)
def test_new_refuses_a_bad_name_and_a_folder_in_use(tmp_path, name, cause):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match=cause):
        CliRunner().invoke(backends, ["new", name, "--dir", str(tmp_path)], catch_exceptions=False)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
