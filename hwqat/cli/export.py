"""`hwqat export`."""

from pathlib import Path
from typing import Any

import click

from hwqat.errors import UserError
from hwqat.targets.registry import export_formats, format_named


@click.command()
@click.argument("model")
@click.option(
    "--format",
    "format_name",
    metavar="|".join(export_formats()),
    required=True,
    help="For MLX, llama.cpp, vLLM, torchao, any reader of floats, or ExecuTorch. Their names work too.",
)
@click.option("--output", type=click.Path(path_type=Path), required=True, help="The file or folder to write.")
@click.option("--overwrite", is_flag=True, help="Replace the file or the model that is there.")
@click.option("--base", help="The float model for an adapter, in place of the one that it names.")
@click.option("--revision", help="The hub revision of MODEL.")
@click.option("--trust-remote-code", is_flag=True, help="Let the model run Python code of its own.")
def export(model: str, format_name: str, output: Path, overwrite: bool, **opening: Any) -> None:
    """Write MODEL, a folder or a hub name, in another format without changing a code, and run it."""
    if format_named(format_name) not in export_formats():
        raise UserError(
            f"--format {format_name} is how a run saves its model/ folder, which needs no export. "
            f"Choose from: {', '.join(export_formats())}."
        )

    from hwqat.sources.source import ModelSource
    from hwqat.targets import exporting

    done = exporting.export(ModelSource(model, **opening), format_name, output, overwrite, "--overwrite")
    size = f"{done.bytes / 1e6:,.1f} MB"
    click.echo(f"Wrote {done.path} ({size}). Read back, it has its source's codes and floats.")
    for note in done.notes:
        click.echo(note)
