"""Damage to the files in which hwqat keeps track of an output folder."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from hwqat.config.schema import RunConfig
from hwqat.errors import UserError
from hwqat.output.checked_json import Damaged, checked_text, read_checked
from hwqat.output.ledger import LEDGER, SPARE, Ledger
from hwqat.output.model_folder import Claim, ModelOutput
from hwqat.train.checkpoints import newest_checkpoint

FROZEN = Path(__file__).parents[1] / "frozen/releases/0.2.0/qat"


def test_no_flipped_bit_passes_for_other_content(tmp_path):
    entries = {"record": {"step": 12, "seconds": 0.5}}
    sound = checked_text(entries).encode()
    for bit in range(8 * len(sound)):
        flipped = bytearray(sound)
        flipped[bit // 8] ^= 1 << bit % 8
        (path := tmp_path / str(bit)).write_bytes(flipped)
        with suppress(Damaged):
            assert read_checked(path, "record") == entries


def test_a_later_release_is_not_taken_for_damage(tmp_path):
    (tmp_path / "later.json").write_text(checked_text({"format_version": 3}))
    with pytest.raises(UserError, match="Upgrade hwqat"):
        read_checked(tmp_path / "later.json")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FROZEN, tmp_path / "run")


def output_of(folder):
    return ModelOutput(RunConfig(output_dir=str(folder)), "qat", resume=True)


@pytest.mark.parametrize("key", ["progress", "rows_per_step", "settings", "record", "bytes"])
def test_a_damaged_key_in_a_manifest_without_a_checksum_leads_to_the_checkpoint_before(folder, key):
    (step,), notes = output_of(folder).checkpoint_steps(), []
    later = shutil.copytree(folder / f"checkpoints/step_{step}", folder / "checkpoints/step_99")
    Ledger(folder).change()
    text = (later / "manifest.json").read_text()
    (later / "manifest.json").write_text(text.replace(f'"{key}"', f'"{key.title()}"'))
    assert newest_checkpoint(output_of(folder), notes.append).progress.step == step
    assert "step_99" in notes[0]


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[: len(text) // 2], lambda text: "", lambda text: text.replace("gguf", "gguF")],
)
def test_a_damaged_ledger_is_restored_whole_with_a_line_that_says_so(folder, damage, capsys):
    Ledger(folder).change()
    sound = (folder / LEDGER).read_text()
    (folder / LEDGER).write_text(damage(sound))
    Ledger(folder).complete_change()
    assert json.loads((folder / LEDGER).read_text()) == json.loads(sound)
    assert f"{LEDGER} was damaged" in capsys.readouterr().err


def test_without_a_spare_the_runs_files_are_its_own_and_none_is_lost(folder):
    assert not (folder / SPARE).exists()
    (folder / LEDGER).write_text("{")
    (folder / "model/mine.txt").write_text("mine")
    with output_of(folder) as output:
        output.check()
        output.claim(Claim(["model.gguf", "Modelfile", "metrics.jsonl"]))
    Ledger(folder).change(removing=["model"])
    assert (folder / "model/mine.txt.yours").read_text() == "mine"


def test_a_damaged_report_is_no_report(folder):
    path = folder / "report.json"
    assert output_of(folder).finished_run()
    path.write_text(path.read_text().replace('"decisions"', '"decisionr"'))
    assert output_of(folder).finished_run() is None
