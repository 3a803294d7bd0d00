"""Where an export may go, and how it appears there whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from hwqat.errors import UserError
from hwqat.models.source import ModelSource


def check_destination(output: Path, source: ModelSource, is_file: bool, overwrite: bool) -> None:
    target = output.resolve()
    folders = [source.folder(), *([Path(source.adapter)] if source.adapter else [])]
    inputs = [
        path for folder in folders for path in folder.glob("*") if path.is_file() and path.suffix != ".gguf"
    ]
    # A file of the hub's cache is a link, so it has two places.
    if any(
        place.is_relative_to(target) for p in inputs for place in (p.resolve(), p.parent.resolve() / p.name)
    ):
        raise UserError(f"--output {output} would overwrite the model that is being exported.")
    if not target.exists():
        return
    if target.is_dir() == is_file:
        found, needed = ("folder", "file") if is_file else ("file", "folder")
        raise UserError(f"--output {output} is a {found}, and this format is a {needed}.")
    if not is_file and not any(target.iterdir()):
        return
    if not is_file and not ((target / "config.json").is_file() and any(target.glob("*.safetensors"))):
        raise UserError(f"{output} holds something other than a model. Choose a new or an empty folder.")
    if not overwrite:
        raise UserError(f"{output} exists. Choose another --output, or pass --overwrite.")


@contextmanager
def staging(output: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `output` only if the block succeeds."""
    target = output.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=f".{target.name}.", suffix=".partial", dir=target.parent)
    except OSError as error:
        raise UserError(f"Cannot write to --output {output}: {error.strerror}.") from error
    with scratch:
        new = Path(scratch.name, "new")
        yield new
        if target.is_dir():
            target.rename(new.with_name("old"))
        new.replace(target)
