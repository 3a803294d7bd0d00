"""Where an export or a saved model may go."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hwqat.errors import UserError, first_few, is_full_disk
from hwqat.output.atomic import complete, partial, staging, sync
from hwqat.output.ledger import Ledger
from hwqat.signals import stopping_later
from hwqat.terminal import say


def protect_sources(output: Path, folders: Iterable[Path]) -> None:
    inputs = [path for one in folders for path in one.glob("*") if path.is_file() and path.suffix != ".gguf"]
    # A file of the hub's cache is a link, so it has two places.
    places = (place for path in inputs for place in (path.resolve(), path.parent.resolve() / path.name))
    if any(place.is_relative_to(output.resolve()) for place in places):
        raise UserError(f"Writing {output} would overwrite the model that it is made from.")


def protect_foreign_folder(output: Path) -> None:
    is_model = (output / "config.json").is_file() and any(output.glob("*.safetensors"))
    left_by_a_kill, is_model = partial(output / "hwqat"), is_model or Ledger(output).is_changing
    if output.is_dir() and not is_model and any(path != left_by_a_kill for path in output.iterdir()):
        raise UserError(f"{output} holds something other than a model. Choose a new or an empty folder.")


@contextmanager
def writing_to(output: Path, files: Sequence[str] | None, overwrite: bool, flag: str) -> Iterator[Path]:
    """Yield where to write what then becomes `output`: a folder whose `files` it replaces, or else a file.

    `flag` is how the caller's user says `overwrite`.
    """
    final, is_file = output.resolve(), files is None
    if final.exists() and final.is_dir() == is_file:
        found, needed = ("folder", "file") if is_file else ("file", "folder")
        raise UserError(f"{output} is a {found}, and this format is a {needed}.")
    if (final / "adapter_config.json").exists():
        raise UserError(f"{output} holds an adapter, which would be loaded instead. Choose another folder.")
    taken = [path for pattern in files or () for path in output.glob(pattern)]
    taken = [output] if final.is_file() else taken
    if taken and not overwrite:
        raise UserError(f"{taken[0]} exists. Choose another place, or pass {flag}.")
    with ExitStack() as stack:
        try:
            if exists := final.is_dir():  # it may be a mount point, so the new files are made inside it
                Ledger(final).complete_change()
            folder = stack.enter_context(staging(final / "hwqat" if exists else final))
        except OSError as error:
            if is_full_disk(error):
                raise
            raise UserError(f"Cannot write to {output}: {error.strerror}.") from error
        yield (path := folder / final.name if is_file else folder)
        complete(folder)
        with stopping_later():  # half of one model and half of another would be neither
            if not is_file:
                old = [final / one.relative_to(output) for one in taken if one.is_file()]
                Ledger(final if exists else folder).replace_model(folder, old)
            if not exists:
                sync(path.replace(final).parent)
    gone = [one.name for one in taken if not (one.exists() or any(one.parent.glob(f"{one.name}.yours*")))]
    if gone:
        say(f"Note: the model that was in {output} is replaced, and so its {first_few(gone, 9)} went too.")
