"""The records of one JSON, CSV, Parquet or Arrow file, a little at a time."""

import bz2
import csv
import gzip
import json
import lzma
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from hwqat.errors import UserError

MAX_ROW_CHARACTERS = 16_000_000
MAX_JSON_CHARACTERS = 1 << 30
ARROW_ROWS = 64
TEXTS, TABLES, BINARIES = (".txt", ".md"), (".csv", ".tsv"), (".parquet", ".arrow")
SUFFIXES = (*TEXTS, ".jsonl", ".ndjson", ".json", *TABLES, *BINARIES)
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# How pandas, databases and spreadsheets write a missing cell. NA and None may well be answers.
MISSING = dict.fromkeys(("NaN", "nan"), math.nan) | dict.fromkeys(("null", "NULL", "<NA>", "#N/A", "\\N"))

Note = Callable[[str], None]
Records = Iterator[tuple[str, Any]]
"""Records, each with its line or row for errors."""


def suffix_of(path: Path) -> str:
    """Return a file's suffix, or for a compressed file that of its content."""
    inner = Path(path.stem).suffix.lower()
    return inner if path.suffix.lower() in COMPRESSIONS and inner not in BINARIES else path.suffix.lower()


def numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def column_names(names: Iterable[str], where: str) -> list[str]:
    plain = [name.strip().lower() or f"number {number}" for number, name in enumerate(names, 1)]
    if len(set(plain)) < len(plain):
        raise UserError(f"{where}: more than one column is named {Counter(plain).most_common(1)[0][0]}.")
    return plain


def arrow_rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        kinds = [column.type for column in batch.schema]
        for row in batch.to_pylist():
            yield {name: _as_written(row[name], kind) for name, kind in zip(row, kinds, strict=False)}


def data_set_rows(table: Any) -> Iterator[dict[str, Any]]:
    """Return the rows of a `datasets.Dataset`."""
    return arrow_rows(table.with_format("arrow").iter(ARROW_ROWS))


def _as_written(value: Any, kind: Any) -> Any:
    """Return an Arrow value without the nulls that fill its objects, which a template would print."""
    import pyarrow

    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(kind, pyarrow.MapType):
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(kind, pyarrow.StructType):
        return {key: _as_written(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and not pyarrow.types.is_primitive(kind.value_type):
        return [_as_written(item, kind.value_type) for item in value]
    return value


@dataclass(frozen=True)
class DataFile:
    name: str

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        opener = COMPRESSIONS.get(self.path.suffix.lower(), open)
        try:
            with opener(self.path, "rt", encoding="utf-8-sig") as file:
                yield file
        except UnicodeDecodeError as error:
            raise UserError(f"{self.name} is not UTF-8 text. Save it with that encoding.") from error
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise UserError(f"Cannot read {self.name}: {getattr(error, 'strerror', 0) or error}.") from error

    def check_text(self, text: str) -> str:
        if "\0" in text:  # UTF-16 without its mark decodes as UTF-8, with NULs in between
            raise UserError(f"{self.name} holds NUL bytes, so it is not UTF-8 text.")
        return text

    def records(self, note: Note) -> Records:
        suffix = suffix_of(self.path)
        if suffix in BINARIES:
            yield from self._binary(suffix)
            return
        with self.open() as file:
            yield from self._table(file, suffix, note) if suffix in TABLES else self._json(file, suffix, note)

    def _lines(self, file: TextIO) -> Iterator[str]:
        file.seek(0)
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                limit = f"{MAX_ROW_CHARACTERS:,} characters"
                raise UserError(f"{self.name}, line {number}: longer than the limit of {limit}.")
            yield line

    def _json(self, file: TextIO, suffix: str, note: Note) -> Records:
        """Read JSON or JSON Lines under either suffix: `datasets` writes JSON Lines as .json."""
        lines = filter(None, map(str.strip, iter(lambda: file.readline(MAX_ROW_CHARACTERS), "")))
        first = self.check_text(next(lines, ""))
        is_document = first == "{" or first.startswith("[") or (suffix == ".json" and bool(first))
        if not is_document or (next(lines, None) and _is_json(first)):
            for number, line in enumerate(self._lines(file), 1):
                if line.strip():
                    yield f"line {number}", self._parsed(line.strip(), number)
            return
        file.seek(0)
        text = "".join(islice(iter(lambda: file.read(1 << 20), ""), (MAX_JSON_CHARACTERS >> 20) + 1))
        if len(text) > MAX_JSON_CHARACTERS:
            raise UserError(f"{self.name} is one JSON value past the limit of 1 GiB. Save it as JSON Lines.")
        document = self._parsed(text, 1)
        if isinstance(document, dict) and (key := _key_of_rows(document)):
            if others := [name for name in document if name != key]:
                note(f"The rows of {self.name} are those under {key}. Not used: {', '.join(others)[:300]}.")
            document = document[key]
        yield from numbered(document if isinstance(document, list) else [document])

    def _parsed(self, text: str, first_line: int) -> Any:
        def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            if len(values := dict(pairs)) < len(pairs):
                key = Counter(key for key, _ in pairs).most_common(1)[0][0]
                where = self.name if "\n" in text else f"{self.name}, line {first_line}"
                raise UserError(f"{where}: an object has the key {key} more than once.")
            return values

        try:
            return json.loads(text, object_pairs_hook=without_repeats)
        except json.JSONDecodeError as error:
            where = f"{self.name}, line {first_line + error.lineno - 1}"
            raise UserError(f"{where}: not valid JSON ({error.msg}, column {error.colno}).") from error
        except (RecursionError, ValueError) as error:
            raise UserError(f"{self.name}, line {first_line}: the JSON is past a limit ({error}).") from error

    def _dialect(self, file: TextIO, suffix: str, note: Note) -> dict[str, Any]:
        """Return the arguments of `csv.reader`, judged by the first line."""
        first = self.check_text(next(filter(str.strip, self._lines(file)), ""))
        unquoted = re.sub('"[^"]*"', "", first)
        separator = max("\t,;|" if suffix == ".tsv" else ",;\t|", key=unquoted.__contains__)
        dialect: dict[str, Any] = {"delimiter": separator, "strict": True}
        if 0 < first.count(separator) == first.count(f"{separator} "):
            dialect["skipinitialspace"] = True
            note(f"{self.name} has a space after each separator, so spaces that begin a cell are left out.")
        if separator == "\t":  # some programs quote the cells of such a file, and others never do
            try:
                rows = csv.reader(self._lines(file), **dialect)
                ends = [rows.line_num for row in rows if any("\n" in one and "\t" in one for one in row)]
            except csv.Error:
                ends, dialect["quoting"] = [], csv.QUOTE_NONE
                note(
                    f"The cells of {self.name} are not quoted as a CSV's are, so each quote is read as text."
                )
            if ends:
                note(
                    f"{self.name}, line {ends[0]}: a quoted cell with tabs and line breaks ends here. "
                    "If those are rows, and the quotes are text, save the file as CSV or JSON Lines."
                )
        return dialect

    def _table(self, file: TextIO, suffix: str, note: Note) -> Records:
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        dialect = self._dialect(file, suffix, note)
        reader = csv.reader(self._lines(file), **dialect)
        filled = (cells for cells in reader if any(cell.strip() for cell in cells))
        try:
            header = next(filled, [])
            if header == ["sep=", ""]:  # Excel's way to name the separator
                header = next(filled, [])
            names, header_line = column_names(header, self.name), reader.line_num
            for cells in filled:
                if not any(header[1:]) and (any(cells[1:]) or len(cells) != len(header)):
                    raise UserError(
                        f"{self.name}, line {reader.line_num}: {len(cells)} cells, but line {header_line} "
                        f"names one column, {header[0][:60]!r}. If that is a title, remove it: the column "
                        "names come first. If not, put quotes around each cell that holds the separator."
                    )
                if len(cells) != len(header):
                    raise UserError(
                        f"{self.name}, line {reader.line_num}: {len(cells)} cells under {len(header)} column "
                        "names. Those belong on the first line, with no title above them, and a cell that "
                        f"holds {dialect['delimiter']!r} needs quotes around it."
                    )
                if cells == header and len(header) > 1:
                    note(f"{self.name} repeats its column names further down. Those lines are passed over.")
                    continue
                for cell in filter(MISSING.__contains__, cells):
                    note(f"A cell of {self.name} that holds only {cell} is read as missing.")
                values = (MISSING.get(cell, cell) for cell in cells)
                yield f"line {reader.line_num}", dict(zip(names, values, strict=True))
        except csv.Error as error:
            raise UserError(
                f"{self.name}, line {reader.line_num}: {error}. A cell that starts with a quote must end "
                "with one, and have each quote within it doubled."
            ) from error

    def _binary(self, suffix: str) -> Records:
        import pyarrow.parquet

        try:
            if suffix == ".parquet":
                rows = arrow_rows(pyarrow.parquet.ParquetFile(self.path).iter_batches(ARROW_ROWS))
            else:
                from datasets import Dataset

                rows = data_set_rows(Dataset.from_file(str(self.path)))
            yield from numbered(rows)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise UserError(f"Cannot read {self.name} as {suffix[1:].capitalize()}: {error}") from error


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _key_of_rows(document: dict[str, Any]) -> str | None:
    """Return the key of the rows, as in {"data": [...]}, unless the file is one row with lists of its own."""
    lists = [key for key, value in document.items() if isinstance(value, list) and value]
    keys = [key for key in lists if isinstance(document[key][0], dict)]
    if len(keys) != 1 or re.fullmatch("segments|tools|functions", keys[0]):
        return None
    return None if {"role", "from"} & set(document[keys[0]][0]) else keys[0]
