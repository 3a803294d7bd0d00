"""Files and folders that appear whole or not at all, even if the power fails."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hwqat.distributed import collectives, world


@contextmanager
def scratch(beside: Path) -> Iterator[Path]:
    """An empty hidden folder that is gone afterwards. Every rank calls it, and the lead acts."""
    folder = beside.with_name(f".{beside.name.lstrip('.')}.partial")

    def make() -> None:
        remove(folder)  # what a killed process left
        folder.mkdir(parents=True)

    collectives.on_lead(make)
    try:
        yield folder
        collectives.wait()
    finally:
        if world.is_lead():
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def publishing(final: Path, is_file: bool = False, replacing: Sequence[str] | None = None) -> Iterator[Path]:
    """A folder to fill or a file to write, which becomes `final` only if the block succeeds.

    In a folder that is there already, only the files that `replacing` matches give way, if it is given.
    """
    joins = replacing is not None and final.is_dir()  # it may be a mount point, so the scratch goes inside
    with scratch(final / "new" if joins else final) as folder:
        new = folder / final.name if is_file else folder
        yield new

        def move() -> None:
            _sync(*folder.iterdir(), folder)
            if joins:
                for path in filter(Path.is_dir, folder.iterdir()):  # a rename replaces only a file
                    remove(final / path.name)
                stale = {path for pattern in replacing or () for path in final.glob(pattern)}
                for path in stale - {path.replace(final / path.name) for path in list(folder.iterdir())}:
                    remove(path)
                _sync(final)
                return
            if final.is_dir():
                remove(final)
            _sync(new.replace(final).parent)

        collectives.wait()
        collectives.on_lead(move)


def write_whole(path: Path, text: str) -> None:
    with publishing(path, is_file=True) as new:
        collectives.on_lead(lambda: new.write_text(text, encoding="utf-8"))


def remove(path: Path) -> None:
    """A folder goes at once, by a rename, so that no part of it is ever taken for the whole."""
    if path.is_dir():
        doomed = path.with_name(f".{path.name}.old.partial")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
