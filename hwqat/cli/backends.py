"""`hwqat backends`: see the installed device plugins, check them, and start a new one."""

import json

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hwqat.backend.discovery import discover


@click.group()
def backends() -> None:
    """List, inspect, check and create device plugins."""


@backends.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list instead of a table.")
def list_backends(as_json: bool) -> None:
    """Say which backends are installed, and which of them work on this machine."""
    found = discover()
    if as_json:
        rows = [
            {
                "name": one.name,
                "available": one.status == "available",
                "status": one.status,
                "devices": one.backend.probe.devices if one.backend else (),
                "reason": one.reason,
                "remedy": one.remedy,
            }
            for one in found
        ]
        click.echo(json.dumps(rows, indent=2))
        return
    table = Table("Backend", "Status", "Details", box=None)
    for one in found:
        devices = one.backend.probe.devices if one.backend else ()
        table.add_row(one.name, one.status, Text("\n".join(devices or (one.reason, one.remedy)).strip()))
    Console().print(table)
