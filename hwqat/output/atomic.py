"""Files and folders that appear whole or not at all, even if the power fails."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LONGEST_NAME = 60  # characters of four bytes each, which leaves room for a suffix


def partial(final: Path) -> Path:
    """Return the hidden place beside `final` where it is made."""
    name = final.name.lstrip(".")
    return final.with_name(f".{name if len(name) <= LONGEST_NAME else zlib.crc32(os.fsencode(name))}.partial")


def make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # what a killed process left
    folder.mkdir(parents=True)


@contextmanager
def staging(final: Path) -> Iterator[Path]:
    """Yield an empty hidden folder beside `final`. Whatever is left in it afterwards is removed."""
    make_empty(folder := partial(final))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_whole(path: Path, text: str) -> None:
    with staging(path) as folder:
        (folder / path.name).write_text(text, encoding="utf-8")
        complete(folder)
        sync((folder / path.name).replace(path).parent)


def link(source: Path, destination: Path) -> None:
    """Give a file a second name, which takes no room. A file system without hard links gets a copy."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)


def files_in(path: Path) -> list[Path]:
    """Return the files in a folder, at any depth, or the path itself if it is a file."""
    return sorted(one for one in (path, *path.rglob("*")) if one.is_file())


def complete(folder: Path) -> None:
    """Bring a new folder to the disk, with files as readable as it is: safetensors makes them private."""
    files = files_in(folder)
    for path in files:
        if path.stat().st_mode & 0o666 != (mode := folder.stat().st_mode & 0o666):
            path.chmod(mode)
    sync(*files, *{path.parent for path in files})


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
