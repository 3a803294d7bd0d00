"""Cells that tools write for a missing value."""

import json
import math

import pytest

import hwqat


@pytest.mark.parametrize(("cell", "value"), [("NaN", math.nan), ("null", None), ("\\N", None)])
def test_a_missing_cell_of_a_csv_is_what_it_is_in_json(run, tmp_path, cell, value):
    def outcome(name, text):
        (tmp_path / name).write_text(text)
        try:
            return run("lora", f"data.train={tmp_path / name}", dry_run=True).report.plan.decisions["sample"]
        except hwqat.UserError as error:
            return str(error).partition(": ")[2]

    for response, system in ("b", value), (value, "c"):
        row = {"prompt": "a", "response": response, "system": system}
        line = ",".join(one if isinstance(one, str) else cell for one in row.values())
        found = outcome("rows.csv", f"prompt,response,system\n{line}\n{line}\n")
        assert found == outcome("rows.jsonl", f"{json.dumps(row)}\n" * 2)
        assert ("the column response is" in found) == (response != "b")
