"""Rows and text from files, folders and hub data sets, a little at a time."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from hwqat.errors import UserError

MAX_ROW_CHARACTERS = 16_000_000
MAX_JSON_BYTES = 1 << 30
TEXT_CHUNK = 1 << 16
SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
SPEC = re.compile(r"(?P<name>.+?)(?::(?P<subset>[\w.-]+))??(?::(?P<split>(?:[\w-]+(?:\[[^\]]*\])?\+?)+))?")


@dataclass(frozen=True)
class Row:
    where: str
    """The file and row, for errors."""
    values: dict[str, Any]
    """By column name, in lower case."""


@dataclass(frozen=True)
class DataSource:
    """`NAME`, `NAME:SPLIT` or `NAME:SUBSET:SPLIT`, where NAME is a file, a folder or a hub data set."""

    name: str
    subset: str | None = None
    split: str | None = None

    @classmethod
    def parse(cls, spec: str) -> "DataSource":
        parts = SPEC.fullmatch(spec)
        source = cls(**parts.groupdict()) if parts and not Path(spec).expanduser().exists() else cls(spec)
        path = source.path
        if not path.exists() and (
            source.suffix in SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source.name)
        ):
            raise UserError(f"There is no data file or folder {source.name}.")
        if path.is_file() and source.suffix not in SUFFIXES:
            raise UserError(f"Cannot tell what {path} holds. Name it with one of {', '.join(SUFFIXES)}.")
        return source

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

    @property
    def suffix(self) -> str:
        return "" if self.path.is_dir() else self.path.suffix.lower()

    def text(self) -> Iterator[str]:
        """A .txt file in pieces, cut between words so that they tokenize as the whole would."""
        if self.split:
            raise UserError(f"{self.name} is one stream of text, and has no split {self.split}.")
        with self._open() as file:
            rest = ""
            while chunk := file.read(TEXT_CHUNK):
                if "\0" in chunk:  # UTF-16 without its mark decodes as UTF-8, with NULs in between
                    raise UserError(f"{self.name} holds NUL bytes, so it is not UTF-8 text.")
                text = rest + chunk
                last_gap = re.match(r".*\w(?= \w)", text, re.DOTALL)
                cut = last_gap.end() if last_gap else len(text)
                yield text[:cut]
                rest = text[cut:]
            yield rest

    def rows(self, default_split: str = "train") -> Iterator[Row]:
        if not self.path.is_file():
            records = self._data_set(self.split or default_split)
        elif self.split:
            records = self._file_split(self.split)
        else:
            records = self._file()
        for place, record in records:
            where = f"{self.name}, {place}"
            if not isinstance(record, dict):
                raise UserError(
                    f"{where}: expected an object with named columns, but got {str(record)[:40]}."
                )
            yield Row(where, dict(zip(_column_names(list(record), where), record.values(), strict=True)))

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                yield file
        except UnicodeDecodeError as error:
            raise UserError(f"{self.name} is not UTF-8 text. Save it with that encoding.") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}.") from error

    def _lines(self, file: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise UserError(
                    f"{self.name}, line {number}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
                )
            yield line

    def _file(self) -> Iterator[tuple[str, Any]]:
        if self.suffix == ".parquet":
            yield from self._parquet()
            return
        with self._open() as file:
            if self.suffix in (".csv", ".tsv"):
                yield from self._table(file)
                return
            is_array = file.read(4096).lstrip().startswith("[") and self.suffix == ".json"
            file.seek(0)
            if not is_array:  # `datasets` writes JSON Lines under the name .json
                for number, line in enumerate(self._lines(file), 1):
                    if line.strip():
                        yield f"line {number}", self._json(line.strip(), number)
            elif self.path.stat().st_size > MAX_JSON_BYTES:
                raise UserError(
                    f"{self.name} is one JSON array past the limit of 1 GiB. Save it as JSON Lines."
                )
            else:
                yield from _numbered(self._json(file.read(), 1))

    def _json(self, text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            where = f"{self.name}, line {first_line + error.lineno - 1}"
            raise UserError(f"{where}: not valid JSON ({error.msg}, column {error.colno}).") from error
        except (RecursionError, ValueError) as error:
            raise UserError(f"{self.name}, line {first_line}: the JSON is past a limit ({error}).") from error

    def _table(self, file: TextIO) -> Iterator[tuple[str, Any]]:
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        reader = csv.reader(self._lines(file), delimiter="\t" if self.suffix == ".tsv" else ",", strict=True)
        filled = (cells for cells in reader if any(cell.strip() for cell in cells))
        advice = "A .csv needs commas between columns, a .tsv tabs, and both the column names first."
        try:
            header = next(filled, [])
            if len(header) == 1 and (separator := re.search(r"[;,|\t]", header[0])):
                raise UserError(f"{self.name} has {separator[0]!r} as its separator. {advice}")
            _column_names(header, self.name)
            for cells in filled:
                if len(cells) != len(header):
                    raise csv.Error(f"{len(cells)} cells under {len(header)} column names")
                yield f"line {reader.line_num}", dict(zip(header, cells, strict=True))
        except csv.Error as error:
            raise UserError(f"{self.name}, line {reader.line_num}: {error}. {advice}") from error

    def _parquet(self) -> Iterator[tuple[str, Any]]:
        import pyarrow.parquet

        try:
            batches = pyarrow.parquet.ParquetFile(self.path).iter_batches(batch_size=1024)
            yield from _numbered(record for batch in batches for record in batch.to_pylist())
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"Cannot read {self.name} as Parquet: {error}") from error

    def _file_split(self, split: str) -> Iterator[tuple[str, Any]]:
        from datasets import ReadInstruction

        count = sum(1 for _ in self._file())
        try:
            parts = ReadInstruction.from_spec(split).to_absolute({"train": count})
        except ValueError as error:
            raise UserError(
                f"{self.name} has one split, train, to slice as in train[:95%]: {error}"
            ) from error
        for part in parts:
            yield from islice(self._file(), part.from_, part.to)

    def _data_set(self, split: str) -> Iterator[tuple[str, Any]]:
        import datasets

        try:
            if (self.path / "dataset_dict.json").is_file() or (self.path / "state.json").is_file():
                stored = datasets.load_from_disk(str(self.path))
                splits = stored if isinstance(stored, dict) else {"train": stored}
                split = split if self.split or split in splits else "train"
                parts = datasets.ReadInstruction.from_spec(split).to_absolute(
                    {k: len(v) for k, v in splits.items()}
                )
                tables = [splits[part.splitname].select(range(part.from_, part.to)) for part in parts]
            else:
                name = str(self.path) if self.path.is_dir() else self.name
                if not self.split and split not in datasets.get_dataset_split_names(name, self.subset):
                    split = "train"
                tables = [datasets.load_dataset(name, self.subset, split=split)]
        except Exception as error:  # datasets has no common type for network, format and split errors
            raise UserError(f"Cannot read the data set {self.name}: {error.__cause__ or error}") from error
        yield from _numbered(record for table in tables for record in table)


def _numbered(records: Any) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _column_names(names: list[str], where: str) -> list[str]:
    plain = [name.strip().lower() for name in names]
    if twice := [name for name in set(plain) if name and plain.count(name) > 1]:
        raise UserError(f"{where}: more than one column is named {twice[0]}.")
    return plain
