"""Rows and text from files, folders, patterns and hub data sets, a little at a time."""

import glob
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from hwqat.data import file_formats
from hwqat.data.file_formats import SUFFIXES, TABLES, TEXTS, DataFile, Note, Records, column_names, suffix_of
from hwqat.data.folders import data_files, files_under, splits_of
from hwqat.errors import UserError, first_few

TEXT_CHUNK = 1 << 16
SAVED_DATA_SETS = ("dataset_dict.json",), ("state.json", "dataset_info.json")
SPEC = re.compile(r"(?P<name>.+?)(?::(?P<subset>[\w.-]+))??(?::(?P<split>(?:[\w-]+(?:\[[^\]]*\])?\+?)+))?")


@dataclass(frozen=True)
class Row:
    where: str
    """The file and row, for errors."""
    values: dict[str, Any]
    """The row's values by column name, in lower case."""
    from_table: bool = False
    """Whether it is a CSV's, where every value is text."""


@dataclass(frozen=True)
class Part:
    """One file of a source, or a whole data set that `datasets` keeps."""

    name: str
    records: Records | None
    """Its records, or None for a stream of text."""

    def text(self) -> Iterator[str]:
        """Yield the text in pieces, cut between words so that they tokenize as the whole would."""
        source, rest = DataFile(self.name), ""
        with source.open() as file:
            while chunk := source.check_text(file.read(TEXT_CHUNK)):
                text = rest + chunk
                last_gap = re.match(r".*\w(?= \w)", text, re.DOTALL)
                cut = last_gap.end() if last_gap else len(text)
                yield text[:cut]
                rest = text[cut:]
            yield rest

    def rows(self) -> Iterator[Row]:
        from_table = suffix_of(Path(self.name)) in TABLES
        for place, record in self.records or ():
            where = f"{self.name}, {place}"
            if not isinstance(record, dict):
                found = str(record)[:40]
                raise UserError(f"{where}: expected an object with named columns, but got {found}.")
            yield Row(where, dict(zip(column_names(record, where), record.values(), strict=True)), from_table)


@dataclass(frozen=True)
class DataSource:
    """`NAME`, `NAME:SPLIT` or `NAME:SUBSET:SPLIT`. NAME is a file, a folder, a pattern or a hub data set."""

    name: str
    subset: str | None = None
    split: str | None = None

    @classmethod
    def parse(cls, spec: str) -> "DataSource":
        parts = SPEC.fullmatch(spec)
        source = cls(**parts.groupdict()) if parts and not Path(spec).expanduser().exists() else cls(spec)
        path = source.path
        if source._is_pattern:
            if not source._matches():
                raise UserError(f"No file matches {source.name}.")
        elif not path.exists():
            if suffix_of(path) in SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source.name):
                raise UserError(f"There is no data file or folder {source.name}.")
        elif path.is_file() and suffix_of(path) not in SUFFIXES:
            raise UserError(f"Cannot tell what {path} holds. Name it with one of {', '.join(SUFFIXES)}.")
        return source

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

    def parts(self, default_split: str, note: Note) -> Iterator[Part]:
        """Yield the parts of the split that the source names, or else of the nearest to `default_split`."""
        is_saved = any(all((self.path / name).is_file() for name in names) for names in SAVED_DATA_SETS)
        if is_saved or not (self.path.exists() or self._is_pattern):
            yield Part(self.name, self._data_set(default_split, is_saved))
            return
        found, splits = self._files()
        split = self.split or _nearest(default_split, splits)
        names = re.findall(r"([\w-]+)(?:\[[^\]]*\])?", split)
        if absent := [name for name in names if name not in splits]:
            raise UserError(
                f"{self.name} has no split {absent[0]}, only {', '.join(splits)}. Name or slice one, as in "
                f"{self.name}:{next(iter(splits))}[:95%]."
            )
        files = [file for name in names for file in splits[name]]
        read = {file.resolve() for file in files}
        if others := [self._short(file) for file in found if file.resolve() not in read]:
            why = f"not data of its {split} split" if len(splits) > 1 else "not data"
            note(f"Passed over in {self.name}, as {why} ({len(others):,}): {first_few(others, 20)}.")
        texts = [self._short(file) for file in files if suffix_of(file) in TEXTS]
        if 0 < len(texts) < len(files):
            note(f"Read as plain text, beside the rows of {self.name}: {first_few(texts, 20)}.")
        if "[" in split:
            yield from self._sliced(split, {name: splits[name] for name in names}, note)
        else:
            yield from (self._part(file, note) for file in files)

    @property
    def _is_pattern(self) -> bool:
        return bool(re.search(r"[*?[]", self.name)) and not self.path.exists()

    def _matches(self) -> list[Path]:
        paths = map(Path, sorted(glob.glob(str(self.path), recursive=True)))
        files = (file for path in paths for file in (files_under(path) if path.is_dir() else [path]))
        return list(dict.fromkeys(files))

    def _short(self, file: Path) -> str:
        return str(file.relative_to(self.path) if self.path.is_dir() else file)

    def _files(self) -> tuple[list[Path], dict[str, list[Path]]]:
        """Return all the files that are there, and those of each split."""
        if self.path.is_file():
            return [self.path], {"train": [self.path]}
        if self._is_pattern:
            found = self._matches()
            splits = {"train": data_files(found, self.path)}
        else:
            with self._reading():
                found, splits = files_under(self.path), splits_of(self.path, self.subset)
        if not any(splits.values()):
            raise UserError(f"{self.name} has no data file. Their names end in one of {', '.join(SUFFIXES)}.")
        return found, splits

    def _part(self, file: Path, note: Note) -> Part:
        name = self.name if file == self.path else str(file)
        return Part(name, None if suffix_of(file) in TEXTS else DataFile(name).records(note))

    def _sliced(self, split: str, splits: dict[str, list[Path]], note: Note) -> Iterator[Part]:
        from datasets import ReadInstruction

        counts = {}
        for file in (file for files in splits.values() for file in files):
            if (part := self._part(file, note)).records is None:
                raise UserError(f"{part.name} is one stream of text, and has no split {split}.")
            counts[file] = sum(1 for _ in part.records)
        try:
            totals = {name: sum(map(counts.__getitem__, files)) for name, files in splits.items()}
            ranges = ReadInstruction.from_spec(split).to_absolute(totals)
        except ValueError as error:
            remedy = "Slice as in train[:95%]"
            raise UserError(f"Cannot take {split} of {self.name}. {remedy}: {error}") from error
        for wanted in ranges:
            before = 0
            for file in splits[wanted.splitname]:
                start, stop = max(0, wanted.from_ - before), min(counts[file], wanted.to - before)
                if start < stop:
                    part = self._part(file, note)
                    yield Part(part.name, islice(part.records or (), start, stop))
                before += counts[file]

    def _data_set(self, split: str, is_saved: bool) -> Records:
        import datasets

        with self._reading():
            if is_saved:
                stored = datasets.load_from_disk(str(self.path))
                splits = stored if isinstance(stored, dict) else {"train": stored}
                split = self.split or _nearest(split, splits)
                lengths = {name: len(table) for name, table in splits.items()}
                parts = datasets.ReadInstruction.from_spec(split).to_absolute(lengths)
                tables = [splits[part.splitname].select(range(part.from_, part.to)) for part in parts]
            else:
                list_splits = datasets.get_dataset_split_names
                split = self.split or _nearest(split, list_splits(self.name, self.subset))
                tables = [datasets.load_dataset(self.name, self.subset, split=split)]
        yield from file_formats.numbered(row for table in tables for row in file_formats.data_set_rows(table))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # datasets has no common type for network, format and split errors
            raise UserError(f"Cannot read the data set {self.name}: {error.__cause__ or error}") from error


def _nearest(split: str, splits: Container[str]) -> str:
    choices = ("test", "validation") if split == "test" else (split,)
    return next((one for one in choices if one in splits), "train")
