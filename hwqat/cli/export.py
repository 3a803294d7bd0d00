"""`hwqat export`."""

from pathlib import Path

import click

from hwqat.targets.registry import export_formats


@click.command()
@click.argument("model")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(export_formats()),
    required=True,
    help="A file for llama.cpp, a folder of torchao's tensors, or a folder of plain float weights.",
)
@click.option("--output", type=click.Path(path_type=Path), required=True, help="The file or folder to write.")
@click.option("--overwrite", is_flag=True, help="Replace the file or the model that is there.")
@click.option("--trust-remote-code", is_flag=True, help="Let the model run Python code of its own.")
def export(model: str, format_name: str, output: Path, overwrite: bool, trust_remote_code: bool) -> None:
    """Write MODEL, a folder or a hub name, in another format without changing a weight."""
    from hwqat.targets import exporting

    done = exporting.export(model, format_name, output, overwrite, trust_remote_code, "--overwrite")
    click.echo(f"Wrote {done.path} ({done.bytes / 1e6:,.1f} MB). Read back, it equals its source.")
    for note in done.notes:
        click.echo(note)
