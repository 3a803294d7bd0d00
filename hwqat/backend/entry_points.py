"""The entry points of the installed packages. Finding them reads a file of each package, so they are kept."""

import os
import sys
from functools import lru_cache
from importlib import metadata


def entry_points(group: str) -> metadata.EntryPoints:
    """Return a group's entry points. They are read again once the path, or a folder on it, has changed."""
    return _read(group, tuple((folder, _changed_at(folder)) for folder in sys.path))


@lru_cache(16)
def _read(group: str, _path: object) -> metadata.EntryPoints:
    return metadata.entry_points(group=group)


def _changed_at(folder: str) -> int | None:
    try:
        return os.stat(folder or ".").st_mtime_ns
    except OSError:
        return None
