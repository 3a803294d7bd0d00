"""A vendor's list of known failures, which must not outlive them."""

from dataclasses import replace
from pathlib import Path

from hwqat.errors import UserError
from hwqat_conformance.results import Column, Result

Expected = dict[str, dict[str, str]]  # the reason, by backend and check


def read(path: Path) -> Expected:
    expected: Expected = {}
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        entry, _, reason = line.partition("#")
        match entry.split():
            case [backend, check]:
                expected.setdefault(backend, {})[check] = reason.strip()
            case [_, *_]:
                raise UserError(f"{path}, line {number}: write `BACKEND CHECK  # reason`, not {line!r}.")
    return expected


def apply(expected: Expected, column: Column, complete: bool) -> Column:
    """Excuse the listed failures, and flag the entries that excuse nothing. `complete`: every check ran."""
    if column.target.absence:
        return column
    listed = dict(expected.get(column.target.name, {}))
    results = []
    for result in column.results:
        if (reason := listed.pop(result.check, None)) is None:
            results.append(result)
        elif result.status == "failed":
            results.append(replace(result, status="expected failure", reason=reason or result.reason))
        else:
            results.append(replace(result, status="stale", reason="it no longer fails; remove its entry"))
    if complete:
        results += [Result("backend", check, "stale", "no such check; remove its entry") for check in listed]
    return replace(column, results=tuple(results))
