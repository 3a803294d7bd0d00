"""The refusals that keep a run from replacing its inputs or the user's files, or from filling the disk."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from hwqat.config.schema import RunConfig
from hwqat.config.text import leaves
from hwqat.errors import RunError, UserError
from hwqat.output.ledger import Ledger

CHECKPOINT = re.compile(r"step_([1-9]\d*)")
INPUTS = ("model", "base", "teacher", "data.train", "data.eval")


def protect_inputs(ledger: Ledger, config: RunConfig, bases: Iterable[str] = ()) -> None:
    """Refuse if the run would replace what the config names, or one of the `bases` that adapters name."""
    folder, settings = ledger.folder.resolve(), dict(leaves(config.model_dump(mode="json")))
    ours = [(folder / file).resolve() for file in ledger.state.files]
    inputs = [("base", one) for one in bases]
    for key, given in ((key, settings.get(key)) for key in INPUTS):
        inputs += [(key, name) for name in (given if isinstance(given, list) else [given]) if name]
    for key, name in inputs:
        path, is_model = Path(os.path.realpath(os.path.expanduser(name))), not key.startswith("data.")
        if path in ours or (is_model and path in (folder, *(file.parent for file in ours))):
            raise UserError(f"output_dir={ledger.folder} would overwrite the input {key}, {name}.")


def protect_users_files(ledger: Ledger, patterns: Iterable[str], steps: int = 0) -> None:
    """Refuse if the user has files that match, or something under the name of one of `steps` checkpoints."""
    taken = [path for pattern in patterns for path in ledger.foreign(pattern)]
    for path in ledger.foreign("checkpoints/step_*"):
        taken += [path] if (found := CHECKPOINT.fullmatch(path.name)) and int(found[1]) <= steps else []
    taken += filter(Path.is_file, [ledger.folder / "checkpoints"] if steps else [])
    if taken:
        raise UserError(
            f"The run would replace {taken[0]}, which hwqat did not write. "
            "Move it, or choose another output_dir."
        )


def check_free_disk(folder: Path, needed: float) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise RunError(
            f"The disk is too full: the result takes at least {needed / 1e6:,.1f} MB, and {folder} has "
            f"{free / 1e6:,.1f} MB left. Free some space."
        )
