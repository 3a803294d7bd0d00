"""Where a model or an adapter lies: in a folder, or in one commit of a hub repository."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import ResolvedRevision, resolve_revision, try_to_load_from_cache
from transformers.utils import cached_file

from hwqat.errors import UserError
from hwqat.sources.files import FORMS, GGML_FILE, weight_files
from hwqat.sources.reading import reading

HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/[\w.-]{1,96})?")


@dataclass(frozen=True)
class Location:
    name: str
    revision: ResolvedRevision | None = None
    """The commit, or None for a folder. The libraries take it, and do not ask the hub again."""

    @classmethod
    def find(cls, name: str, revision: str | None = None, inner: str = "model") -> Self:
        """Locate a folder or a hub model. A run's output folder stands for the `inner` folder in it."""
        path = Path(os.path.expanduser(name))
        if os.path.isdir(path):
            if revision:
                raise UserError(f"{name} is a folder, and only a hub model has a revision. Leave that out.")
            is_run = (path / inner).is_dir() and not (path / "config.json").exists()
            if not (is_run or (path / "config.json").exists()) and (
                sizes := sorted(path.glob(f"[0-9]*/{inner}"))
            ):
                names = ", ".join(str(one.parent) for one in sizes)
                raise UserError(f"{name} holds a run with several sizes. Give one of them: {names}.")
            return cls(str(path / inner if is_run else path))
        if os.path.exists(path):
            raise UserError(f"{name} is a file. Give the folder that holds config.json and the weights.")
        if not HUB_NAME.fullmatch(name):
            raise UserError(f"There is no {inner} folder {name}.")
        with reading("config", name):
            return cls(name, resolve_revision(name, revision=revision))

    @classmethod
    def at_hand(cls, name: str, file: str, revision: str | None = None) -> Self | None:
        """Return the folder that has this file of a model, which for a hub model is in the hub's cache."""
        if name and Path(name, file).is_file():
            return cls(name)
        found = try_to_load_from_cache(name, file, revision=revision) if HUB_NAME.fullmatch(name) else None
        return cls(str(Path(found).parent)) if isinstance(found, str) else None

    def __str__(self) -> str:
        return f"{self.name} at {self.revision.resolved[:7]}" if self.revision else self.name

    @property
    def is_folder(self) -> bool:
        return self.revision is None

    def file(self, name: str) -> Path | None:
        """Return a file's path, or None if it is absent. Offline, one that is not cached is absent."""
        quietly = {"_raise_exceptions_for_missing_entries": False}
        quietly["_raise_exceptions_for_connection_errors"] = False
        with reading("config", self.name):
            found = cached_file(self.name, name, revision=self.revision, **quietly)
        return Path(found) if found else None

    def fetch(self) -> Path:
        """Return the folder with the weights. A hub model's are downloaded in one form.

        They are asked for by name, since mirrors of the hub need not list a commit's files.
        """
        if self.is_folder:
            return Path(self.name)
        names = [name for whole, adapter in FORMS.items() for name in (whole, f"{whole}.index.json", adapter)]
        found = next(filter(None, map(self.file, [*names, GGML_FILE])), None)
        with reading("weights", self.name):
            found = found or Path(cached_file(self.name, names[0], revision=self.revision))  # or the cause
            for shard in weight_files(found.parent):
                cached_file(self.name, str(shard.relative_to(found.parent)), revision=self.revision)
            return found.parent
