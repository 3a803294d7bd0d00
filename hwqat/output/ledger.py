"""The record of the files that hwqat wrote in a folder. Nothing else there is ever removed.

A change is written into the record before it is made, so that the next run completes one that was cut short.
"""

import filecmp
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator

from hwqat.output.atomic import files_in, sync, write_whole
from hwqat.output.checked_json import Damaged, checked_text, read_checked
from hwqat.output.manifest import MANIFEST, listed_files, measure_file
from hwqat.output.migration import EDITED, OLD_LIST, state_without_ledger
from hwqat.output.report import Record
from hwqat.terminal import say

LEDGER = ".hwqat.json"
SPARE = ".hwqat.spare.json"  # a run's folder has the ledger twice, since nothing else could tell all of it
NOTHING: Mapping[Any, str] = {}


def _inside(name: str) -> str:
    if not (path := PurePosixPath(name)).parts or path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{name} is not inside the folder")
    return name


Name = Annotated[str, AfterValidator(_inside)]
Mark = dict[str, int] | None
"""A file's size and checksum, by which an edit shows. None: it is hwqat's whatever it holds."""


class State(Record):
    files: dict[Name, Mark] = {}
    growing: list[Name] = []
    """Patterns for the logs that a run is writing."""
    displaced: bool = False
    """The results and checkpoints are an earlier run's, and the one that replaces it has saved nothing."""
    finished: dict[str, Any] | None = None
    """The identity, if known, of the run that made the result. None once there is a later checkpoint."""
    started: dict[str, Any] | None = None
    """The identity of a run that has finished some stages, and has neither a checkpoint nor a result."""


class Change(Record):
    moves: dict[Name, Name]
    removals: list[Name]
    after: State


class _Stored(Record):
    state: State
    change: Change | None = None


class Ledger:
    """Every file of a run or an export gets its place through `change`, and is removed through it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        stored = self._read(LEDGER)
        self._is_damaged = stored is None and (folder / LEDGER).is_file()
        stored = stored or self._read(SPARE)
        stored = stored or _Stored(state=State(**state_without_ledger(folder, self._is_damaged)))
        # A checkpoint proves itself, so one that was copied in can be resumed.
        listed = (path for one in folder.glob("checkpoints/step_*") for path in listed_files(one))
        files = stored.state.files | dict.fromkeys(map(self._name, listed))
        self.state, self._change = stored.state.model_copy(update={"files": files}), stored.change

    @property
    def is_changing(self) -> bool:
        return self._change is not None

    def files(self, *names: str) -> list[str]:
        """Return hwqat's files, edited or not, that are at or under these names."""
        found = (file for file in self.state.files if any(_is_under(file, name) for name in names))
        return [file for file in found if (self.folder / file).is_file() and not self._is_linked(file)]

    def foreign(self, pattern: str) -> list[Path]:
        """Return the paths that match and hold something, but nothing of hwqat's."""
        paths = self.folder.glob(pattern) if "*" in pattern else [self.folder / pattern]
        held = [path for path in paths if os.path.lexists(path) and not _is_empty_folder(path)]
        return [path for path in held if not self.files(self._name(path))]

    def change(
        self,
        new: Mapping[Path, str] = NOTHING,
        moving: Mapping[str, str] = NOTHING,
        removing: Iterable[str] = (),
        **state: Any,
    ) -> None:
        """In one step, give `new` files or folders their names, and move or remove ours by name."""
        moves = {file: to + file.removeprefix(at) for at, to in moving.items() for file in self.files(at)}
        self._copy_edits(moves)
        marks = {to: measure_file(self.folder / at) for at, to in moves.items()}
        for path, name in new.items():
            for file in files_in(path):
                # Beside a manifest, a difference is damage and not an edit.
                is_listed = (file.parent / MANIFEST).exists()
                marks[str(name / file.relative_to(path))] = None if is_listed else measure_file(file)
        removals = [file for file in self.files(*new.values(), *removing) if file not in {*marks, *moves}]
        staying = sorted({*self.state.files} - {*removals, *moves})
        files = {file: self.state.files[file] for file in staying if (self.folder / file).exists()}
        moves |= {self._name(path): name for path, name in new.items()}
        after = self.state.model_copy(update={"files": files | marks, **state})
        self._store(self.state, Change(moves=moves, removals=removals, after=after))
        self.complete_change()

    def replace_model(self, new: Path, old: Iterable[Path]) -> None:
        """Put the files of the folder `new` in the place of the `old` ones, keeping any of the user's.

        Where hwqat has written no model, the weights and the config are what the user asked to overwrite.
        """
        asked_for = () if self.files("config.json") else ("config.json", "*.safetensors", "*.index.json")
        marks = {self._name(path): None if any(map(path.match, asked_for)) else EDITED for path in old}
        self.state = self.state.model_copy(update={"files": marks | self.state.files})
        files = {path: path.relative_to(new).as_posix() for path in files_in(new)}
        self.change(files, removing=[*marks, OLD_LIST])

    def open_log(self, pattern: str) -> None:
        """Claim the files that a run is about to write in place."""
        self._copy_edits(map(self._name, self.folder.glob(pattern)))
        self._store(self.state.model_copy(update={"growing": [*self.state.growing, pattern]}))

    def close_logs(self) -> None:
        if self.state.growing:
            grown = (path for pattern in self.state.growing for path in self.folder.glob(pattern))
            files = self.state.files | {self._name(path): measure_file(path) for path in grown}
            self._store(self.state.model_copy(update={"files": files, "growing": []}))

    def complete_change(self) -> None:
        """Mend a damaged record, and carry out any change in it. Each step of that can be repeated."""
        if self._is_damaged:
            self._store(self.state, self._change)
        if (change := self._change) is None:
            return
        for source, destination in change.moves.items():
            self._move(self.folder / source, self.folder / destination)
        for path in (self.folder / name for name in change.removals):
            self._make_way(path)
            path.unlink(missing_ok=True)
        for name in (*change.removals, *change.moves):
            with suppress(OSError):  # a folder goes only if it is empty
                for parent in PurePosixPath(name).parents[:-1]:
                    (self.folder / parent).rmdir()
        sync(*filter(Path.is_dir, {(self.folder / name).parent for name in change.moves.values()}))
        self._store(change.after)

    def _move(self, source: Path, destination: Path) -> None:
        if source.is_dir() and destination.is_dir() and not destination.is_symlink():
            for path in sorted(source.iterdir()):
                self._move(path, destination / path.name)
                if path.is_file():  # renaming one of a file's hard links to another leaves both
                    path.unlink()
            sync(destination)
            source.rmdir()
        elif source.exists():
            if not (destination.is_file() and filecmp.cmp(source, destination, shallow=False)):
                self._make_way(destination)
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.replace(destination)

    def _make_way(self, path: Path) -> None:
        if os.path.lexists(path) and not self._is_as_written(self._name(path)):
            keep_as_yours(path)

    def _copy_edits(self, files: Iterable[str]) -> None:
        for path in [self.folder / file for file in files if not self._is_as_written(file)]:
            kept = shutil.copyfile(path, free_name(path, "yours"))
            say(f"Note: hwqat did not write {path} as it was, so a copy is kept as {kept.name}.")

    def _is_as_written(self, file: str) -> bool:
        path = self.folder / file
        if file not in self.state.files or self._is_linked(file) or not path.is_file():
            return False
        return self.state.files[file] is None or self.state.files[file] == measure_file(path)

    def _is_linked(self, file: str) -> bool:
        """Return whether it lies behind a link, and so is the user's. Checkpoints may be on another disk."""
        steps = PurePosixPath(file), *PurePosixPath(file).parents[:-1]
        return any((self.folder / step).is_symlink() for step in steps if str(step) != "checkpoints")

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self.folder))

    def _read(self, name: str) -> _Stored | None:
        with suppress(Damaged, ValueError):
            return _Stored.model_validate(read_checked(self.folder / name, "state", "change"))
        return None

    def _store(self, state: State, change: Change | None = None) -> None:
        if self._is_damaged:
            say(f"Note: {self.folder / LEDGER} was damaged, and is made again from the folder's other files.")
        text = checked_text(_Stored(state=state, change=change).model_dump(mode="json"))
        is_run = "config.yaml" in state.files or (self.folder / SPARE).exists()
        for name in (SPARE, LEDGER) if is_run else (LEDGER,):
            write_whole(self.folder / name, text)
        self.state, self._change, self._is_damaged = state, change, False


def keep_as_yours(path: Path) -> None:
    path.rename(kept := free_name(path, "yours"))
    say(f"Note: hwqat did not write {path} as it was, so it is kept as {kept.name}.")


def free_name(path: Path, word: str) -> Path:
    names = (path.with_name(f"{path.name}.{word}" + f"-{number}" * (number > 1)) for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _is_under(file: str, name: str) -> bool:
    return f"{file}/".startswith(f"{name}/")


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and not any(path.iterdir())
