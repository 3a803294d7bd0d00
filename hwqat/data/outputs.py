"""Telling what hwqat writes from data, where an output folder lies in a data folder or under a pattern."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from hwqat.output.ledger import LEDGER, Ledger
from hwqat.output.names import LOGS, RESULTS
from hwqat.output.report_files import read_report

SET_ASIDE = re.compile(r"\.(yours|kept)(-\d+)?$")

_output: ContextVar[Path | None] = ContextVar("output", default=None)


@contextmanager
def writing_to(folder: Path | None) -> Iterator[None]:
    """Name the run's own output folder, which may hold nothing of hwqat's yet."""
    token = _output.set(folder and folder.resolve())
    try:
        yield
    finally:
        _output.reset(token)


def without_outputs(files: Iterable[Path], source: Path) -> list[Path]:
    """Return the files of a `source` folder or pattern, but for what this run or another one writes.

    The run's own folder is left out whole, unless the source lies in it.
    """
    own, source = _output.get(), source.resolve()

    @cache
    def written(folder: Path) -> set[str]:
        if folder != own and not (folder / LEDGER).is_file():
            return set()
        listed = (name.partition("/")[0] for name in Ledger(folder).state.files)
        return {*listed, *RESULTS, *LOGS, "checkpoints", "wandb"}

    def is_output(file: Path) -> bool:
        if own and file.is_relative_to(own) and not source.is_relative_to(own):
            return True
        for path in (file, *file.parents[:-1]):
            is_written = SET_ASIDE.sub("", path.name) in written(path.parent)
            if is_written and not source.is_relative_to(path):
                return True
        return file.match("report*.json") and read_report(file) is not None

    return [file for file in files if not is_output(file.resolve())]
