"""The one place where a run keeps finished work, under a digest of all that it was made from."""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from hwqat.distributed import collectives
from hwqat.output.atomic import link
from hwqat.output.checked_json import Damaged
from hwqat.output.manifest import MANIFEST, read_manifest, write_manifest
from hwqat.output.model_folder import STAGES, ModelOutput
from hwqat.terminal import say

FILE = "tensors.safetensors"
FOR_ALL_SIZES = "text", "endings", "tasks", "float", "sensitivity", "estimates"
Tensors = dict[str, Tensor]
Write = Callable[[Path], dict[str, Any]]
"""Fills a stage's folder, and returns what else to record."""


@dataclass(frozen=True)
class Entry:
    folder: Path
    record: dict[str, Any]


@dataclass(frozen=True)
class StageCache:
    """A stage is reused only if its digest is the same and its files are whole. Otherwise it is made again.

    Every rank calls every method, and all get what the lead made. Tensors come back mapped from their file.
    """

    output: ModelOutput | None = None
    """Without one, only the methods for tensors work, and they keep nothing."""
    digest: str = ""
    pinned: Mapping[str, str] = field(default_factory=dict)
    """The stages that a checkpoint was made from, which serve whatever their digest, as folders by name."""

    def given(self, *inputs: object) -> "StageCache":
        """Return the cache for stages that also depend on these JSON values."""
        text = json.dumps([self.digest, inputs], sort_keys=True)
        return replace(self, digest=hashlib.sha256(text.encode()).hexdigest()[:16])

    def once(self, name: str, write: Write, lasting: bool = False) -> Entry:
        """Return the stage, which is made if need be. A `lasting` one is kept beside the checkpoints."""
        entry = self.find(name) or self.store(name, write, lasting)
        if lasting and self.output:
            self.output.lasting_stages[name] = entry.folder.relative_to(self.output.root).as_posix()
        return entry

    def find(self, name: str) -> Entry | None:
        """Return the stage if it is whole, be it this run's or one that another size of the run has made."""
        if not (output := self.output):
            return None
        place, parent = f"{STAGES}/{name}-{self.digest}", self._parent(name)
        if own := _whole(output, self.pinned.get(name)) or _whole(output, place):
            return own
        shared = _whole(parent, place) if parent else None
        return shared and self._store(name, partial(_linked, shared), lasting=True)

    def store(self, name: str, write: Write, lasting: bool = False) -> Entry:
        """Make the stage. It replaces others of its name, unless a checkpoint may need them."""
        entry = self._store(name, write, lasting)
        if parent := self._parent(name):
            with parent.storing_stage(f"{STAGES}/{entry.folder.name}", list) as folder:
                _linked(entry, folder, with_manifest=True)
        return entry

    def _parent(self, name: str) -> ModelOutput | None:
        return self.output.parent if self.output and name in FOR_ALL_SIZES else None

    def _store(self, name: str, write: Write, lasting: bool) -> Entry:
        assert self.output is not None
        output, place = self.output, f"{STAGES}/{name}-{self.digest}"

        def outdated() -> list[str]:
            others = [] if lasting and output.checkpoint_steps() else (output / STAGES).glob(f"{name}-*")
            return [f"{STAGES}/{folder.name}" for folder in others if folder.name.rpartition("-")[0] == name]

        with output.storing_stage(place, outdated) as folder:
            write_manifest(folder, record := write(folder))
        return Entry(output / place, record)

    def tensors(self, name: str, make: Callable[[], Tensors]) -> Tensors:
        found = self.find_tensors(name)
        return self.store_tensors(name, make()) if found is None else found

    def find_tensors(self, name: str) -> Tensors | None:
        return load_tensors(entry) if (entry := self.find(name)) else None

    def store_tensors(self, name: str, tensors: Tensors) -> Tensors:
        return (
            load_tensors(self.store(name, lambda at: save_tensors(at, tensors))) if self.output else tensors
        )

    def take_files(self, entry: Entry, destination: Path) -> None:
        """Move a stage's files to a new folder, or copy them if a checkpoint relies on the stage."""
        assert self.output is not None
        is_kept = self.output.has_own_checkpoint and entry.folder in map(
            self.output.root.joinpath, self.output.lasting_stages.values()
        )
        place = shutil.copy if is_kept else shutil.move
        ignore = shutil.ignore_patterns(MANIFEST, ".*")
        collectives.wait()
        collectives.on_lead(lambda: shutil.copytree(entry.folder, destination, False, ignore, place))


NO_CACHE = StageCache()


def _whole(output: ModelOutput, place: str | None) -> Entry | None:
    if not place or (output.overwrite and place not in output.new_stages):
        return None
    try:
        return Entry(output / place, read_manifest(output / place))
    except Damaged as fault:
        if (output / place).exists():
            say(f"Note: {fault}, so that stage is made again.")
    return None


def _linked(entry: Entry, folder: Path, with_manifest: bool = False) -> dict[str, Any]:
    """Link a stage's files into another stage's folder, and return its record."""

    def link_all() -> None:
        for file in entry.folder.iterdir():
            if with_manifest or file.name != MANIFEST:
                link(file, folder / file.name)

    collectives.on_lead(link_all)
    return entry.record


def save_tensors(folder: Path, tensors: Tensors, **record: Any) -> dict[str, Any]:
    """Write the lead's tensors into a stage's folder, and return the `record`."""
    stored = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    collectives.on_lead(lambda: save_file(stored, folder / FILE))
    return record


def load_tensors(entry: Entry) -> Tensors:
    return load_file(entry.folder / FILE)
