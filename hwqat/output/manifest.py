"""Folders that prove they are whole: a manifest, written last, gives each file's size and checksum."""

import json
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hwqat.distributed import collectives, world
from hwqat.errors import UserError
from hwqat.output.atomic import files_in

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


class Damaged(Exception):
    """A folder does not match its manifest. The message names the file."""


def write_manifest(folder: Path, record: dict[str, Any]) -> None:
    """Write the record with the files' checksums. Every rank calls it, once it has written its files."""
    collectives.wait()
    files = _measure(
        folder, collectives.on_lead(lambda: [str(path.relative_to(folder)) for path in files_in(folder)])
    )
    text = json.dumps({"format_version": FORMAT_VERSION, "record": record, "files": files}, indent=2)
    collectives.on_lead(lambda: (folder / MANIFEST).write_text(text + "\n", encoding="utf-8"))


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return the record that `write_manifest` was given. Raises `Damaged` on every rank, or on none."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] != FORMAT_VERSION:
            raise UserError(
                f"{folder} has format version {manifest['format_version']}; this hwqat reads version "
                f"{FORMAT_VERSION}. Upgrade hwqat."
            )
        record, expected = dict(manifest["record"]), dict(manifest["files"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{folder / MANIFEST} is missing or unreadable") from error
    for name, found in _measure(folder, expected).items():
        if found is None:
            raise Damaged(f"{folder / name} is missing or unreadable")
        if found["bytes"] != expected[name]["bytes"]:
            raise Damaged(f"{folder / name} has {found['bytes']:,} of its {expected[name]['bytes']:,} bytes")
        if found != expected[name]:
            raise Damaged(f"{folder / name} does not match its checksum")
    return record


def _measure(folder: Path, names: Iterable[str]) -> dict[str, dict[str, int] | None]:
    """Return each file's size and checksum. The ranks share the reading."""
    mine = {name: measure_file(folder / name) for name in sorted(names)[world.rank() :: world.size()]}
    return dict(sorted(item for share in collectives.gather(mine) for item in share.items()))


def measure_file(path: Path) -> dict[str, int] | None:
    size = crc = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    except OSError:
        return None
    return {"bytes": size, "crc32": crc}


def listed_files(folder: Path) -> list[Path]:
    """Return a folder's manifest, if it is hwqat's, and the files that it names."""
    manifest = stored_object(folder / MANIFEST)
    if not {"format_version", "record", "files"} <= manifest.keys():
        return []
    return [path for path in folder.iterdir() if path.name == MANIFEST or path.name in manifest["files"]]


def stored_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if the file is absent or holds none."""
    with suppress(OSError, ValueError):
        if isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    return {}
