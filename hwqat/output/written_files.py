"""The record in an exported or saved model's folder, by which a later overwrite tells the user's files."""

import json
from collections.abc import Iterable
from pathlib import Path

from hwqat.output.atomic import files_in
from hwqat.output.ledger import keep_as_yours
from hwqat.output.manifest import measure_file
from hwqat.output.migration import stored_object

RECORD = ".hwqat-files.json"
FORMAT_VERSION = 1
THE_MODEL_ITSELF = "config.json", "*.safetensors", "*.index.json"


def record_files(folder: Path) -> None:
    files = {path.relative_to(folder).as_posix(): measure_file(path) for path in files_in(folder)}
    (folder / RECORD).write_text(json.dumps({"format_version": FORMAT_VERSION, "files": files}) + "\n")


def keep_users_files(folder: Path, going: Iterable[Path], new: Path) -> None:
    """Rename those of the files `going` that neither hwqat wrote nor the `new` folder has alike.

    In a folder without a record, the weights and the config are what the user asked to overwrite.
    """
    old, fresh = (stored_object(one / RECORD).get("files", {}) for one in (folder, new))
    for path in going:
        name = path.relative_to(folder).as_posix()
        is_asked_for = not old and any(map(path.match, THE_MODEL_ITSELF))
        if not is_asked_for and measure_file(path) not in (old.get(name), fresh.get(name)):
            keep_as_yours(path)
