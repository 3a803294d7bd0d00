"""JSON files with a version and a checksum of their own, by which any damage shows."""

import json
import zlib
from pathlib import Path
from typing import Any

from hwqat.errors import UserError

FORMAT_VERSION = 1
VERSION, CHECKSUM = "format_version", "crc32"


class Damaged(Exception):
    """A file is not as it was written. The message names it."""


def checked_text(entries: dict[str, Any], indent: int | None = None) -> str:
    """Return the text of a file that holds the entries."""
    entries = json.loads(json.dumps({VERSION: FORMAT_VERSION, **entries}))  # as they will be read
    return json.dumps(entries | {CHECKSUM: _checksum(entries)}, indent=indent) + "\n"


def read_checked(path: Path, *keys: str) -> dict[str, Any]:
    """Return the entries of these keys. A file of an earlier release has no checksum, and passes without."""
    try:
        entries = dict(json.loads(path.read_bytes()))
        version, stated = int(entries[VERSION]), entries.pop(CHECKSUM, None)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is missing or unreadable") from error
    # A later release's checksum covers its own version, which tells it from one flipped bit of ours.
    is_sound = stated == _checksum(entries | {VERSION: FORMAT_VERSION})
    if version > FORMAT_VERSION and not (is_sound and (version ^ FORMAT_VERSION).bit_count() == 1):
        raise UserError(
            f"{path} has format version {version}; this hwqat reads version {FORMAT_VERSION}. Upgrade hwqat."
        )
    if entries.keys() != {VERSION, *keys} or version != FORMAT_VERSION or not (is_sound or stated is None):
        raise Damaged(f"{path} does not match its checksum")
    return {key: entries[key] for key in keys}


def _checksum(entries: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(entries, sort_keys=True).encode())
