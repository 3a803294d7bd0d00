"""Keeping a vendor's torch extension from breaking the backends that do not use it.

torch imports every package in its `torch.backends` entry-point group, and transformers imports those
that it can find. One that lacks its driver then fails the import, or ends the process. So only a
backend's probe may import one, and those that no probe imported are made to look uninstalled.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hwqat.backend.entry_points import entry_points


def hide() -> None:
    """Hide the extensions that are not imported yet. Call it before anything imports torch."""
    if "torch" not in sys.modules:
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    modules: dict[str, Any] = sys.modules  # None there is Python's mark for a module that is absent
    for package in _packages():
        modules.setdefault(package, None)


@contextmanager
def visible() -> Iterator[None]:
    """Let the extensions be imported, for the time of a probe."""
    hide()
    for package in _packages():
        if sys.modules[package] is None:
            del sys.modules[package]
    try:
        yield
    finally:
        hide()


def _packages() -> set[str]:
    return {point.module.partition(".")[0] for point in entry_points(group="torch.backends")}
