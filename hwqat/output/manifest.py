"""Folders that prove they are whole: a manifest, written last, gives each file's size and checksum."""

import json
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hwqat.distributed import collectives, world
from hwqat.output.atomic import files_in
from hwqat.output.checked_json import Damaged, checked_text, read_checked

MANIFEST = "manifest.json"


def write_manifest(folder: Path, record: dict[str, Any]) -> None:
    """Write the record with the files' checksums. Every rank calls it, once it has written its files."""
    collectives.wait()
    files = _measure(
        folder, collectives.on_lead(lambda: [str(path.relative_to(folder)) for path in files_in(folder)])
    )
    text = checked_text({"record": record, "files": files}, indent=2)
    collectives.on_lead(lambda: (folder / MANIFEST).write_text(text, encoding="utf-8"))


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return the record that `write_manifest` was given. Raises `Damaged` on every rank, or on none."""
    record, expected = read_checked(folder / MANIFEST, "record", "files").values()
    for name, found in _measure(folder, expected).items():
        if found is None:
            raise Damaged(f"{folder / name} is missing or unreadable")
        if found["bytes"] != (size := expected[name].get("bytes", found["bytes"])):
            raise Damaged(f"{folder / name} has {found['bytes']:,} of its {size:,} bytes")
        if found != expected[name]:
            raise Damaged(f"{folder / name} does not match its checksum")
    return dict(record)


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
