"""`hwqat backends`: see the installed device plugins, check them, and start a new one."""

import json
from pathlib import Path

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hwqat.backend import discovery
from hwqat.backend.scaffold import write_project
from hwqat.host import cpu_count

OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.group()
def backends() -> None:
    """List, inspect, check and create device plugins."""


@backends.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list instead of a table.")
def list_backends(as_json: bool) -> None:
    """Say which backends are installed, and which of them work on this machine."""
    found = discovery.discover()
    if as_json:
        rows = [
            {
                "name": one.name,
                "available": one.status == "available",
                "status": one.status,
                "simulated": one.name == discovery.simulated(),
                "devices": one.backend.probe.devices if one.backend else (),
                "reason": one.reason,
                "remedy": one.remedy,
            }
            for one in found
        ]
        click.echo(json.dumps(rows, indent=2))
        return
    table = Table("Backend", "Status", Column("Details", overflow="fold"), box=None)
    for one in found:
        devices = one.backend.probe.devices if one.backend else ()
        table.add_row(one.name, one.status, Text("\n".join(devices or (one.reason, one.remedy)).strip()))
    Console().print(table)


@backends.command()
@click.argument("name")
def show(name: str) -> None:
    """Print a backend's answer to every hook, and which answers are hwqat's defaults."""
    one = discovery.find(name)
    click.echo("\n".join(filter(None, (f"{name} is {one.status}", one.reason, one.remedy))))
    if one.backend is None:
        raise SystemExit(2)
    from hwqat.cli.backend_details import hook_answers

    table = Table(Column("Hook", no_wrap=True), "From", Column("Answer", overflow="fold"), box=None)
    for hook, answer in hook_answers(one.backend):
        table.add_row(hook, "plugin" if one.backend.implements(hook) else "default", Text(answer))
    Console().print(table)
    for note in one.backend.probe.notes:
        click.echo(f"Note: {note}")


@backends.command()
@click.argument("names", nargs=-1)
@click.option("--simulate", metavar="NAME", multiple=True, help="Check this backend on the simulated device.")
@click.option("--json", "json_file", type=OUTPUT_FILE, help="Write the results as JSON.")
@click.option("--junit", "junit_file", type=OUTPUT_FILE, help="Write the results as JUnit XML.")
@click.option("--html", "html_file", type=OUTPUT_FILE, help="Write the matrix as a page.")
@click.option(
    "--expected-failures",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file with a line `BACKEND CHECK  # reason` for each known failure.",
)
@click.option("-k", "keyword", default="", metavar="EXPRESSION", help="Select checks, as pytest's -k does.")
@click.option(
    "-j", "--jobs", type=click.IntRange(1), default=min(cpu_count(), 4), help="Processes at a time."
)
def check(
    names: tuple[str, ...],
    simulate: tuple[str, ...],
    json_file: Path | None,
    junit_file: Path | None,
    html_file: Path | None,
    expected_failures: Path | None,
    keyword: str,
    jobs: int,
) -> None:
    """Run the conformance suite on the named backends, or else on all that are available.

    The status is 1 if a check fails, an expected failure is stale, or a named backend is unavailable.
    """
    from hwqat_conformance import expectations, launch, matrix

    expected = expectations.read(expected_failures) if expected_failures else {}
    columns = launch.check(launch.targets(names, simulate), keyword, jobs)
    columns = [expectations.apply(expected, column, complete=not keyword) for column in columns]
    matrix.show(columns)
    files = (json_file, matrix.as_json), (junit_file, matrix.as_junit), (html_file, matrix.as_html)
    for path, render in files:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(render(columns), encoding="utf-8")
    if not all(column.passed for column in columns):
        raise SystemExit(1)


@backends.command()
@click.argument("name")
@click.option("--dir", "folder", type=click.Path(path_type=Path), help="The project's folder [hwqat-NAME].")
def new(name: str, folder: Path | None) -> None:
    """Write an installable plugin project, which passes the check at once on the CPU."""
    folder = folder or Path(f"hwqat-{name}")
    write_project(name, folder)
    click.echo(f"Wrote {folder}. Next:\n  pip install -e {folder.absolute()}\n  hwqat backends check {name}")
