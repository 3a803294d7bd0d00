"""The files `report.json` and `report.html`, under names that no other run has taken."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from hwqat.output.atomic import write_whole
from hwqat.output.ledger import keep_as_yours
from hwqat.output.manifest import stored_object
from hwqat.output.pages import report_page
from hwqat.output.report import Report


def write_report(report: Report, path: Path, metrics: Path | None = None) -> None:
    page = path.with_suffix(".html")
    if page.exists() and path.exists() and page.stat().st_mtime > path.stat().st_mtime:  # it was edited
        keep_as_yours(page)
    write_whole(page, report_page(report, metrics))
    write_whole(path, report.model_dump_json(indent=2, exclude_none=True) + "\n")


def read_report(path: Path) -> Report | None:
    """Return the report in a file, or None if that is absent or damaged."""
    with suppress(ValueError):
        return Report.model_validate(stored_object(path))
    return None


def free_report_path(folder: Path, recipe: str, overwrite: bool, others: Sequence[str]) -> Path:
    """Return `report.json`, or a numbered name if the folder has any of the `others` from another run."""
    path = folder / "report.json"
    is_own = overwrite and stored_object(path).get("recipe") == recipe
    if is_own or not any(os.path.lexists(folder / name) for name in others):
        return path
    paths = (folder / f"report-{recipe}-{number}.json" for number in count(1))
    return next(one for one in paths if not any(map(os.path.lexists, (one, one.with_suffix(".html")))))
