"""Writing a new plugin project from the files in `template/`."""

import re
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from string import Template

from hwqat.backend.discovery import GROUP
from hwqat.backend.hook_results import API_VERSION
from hwqat.errors import UserError

TEMPLATE = Path(__file__).with_name("template")


def write_project(name: str, folder: Path) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        raise UserError(f"{name!r} cannot name a backend. Use a-z, 0-9 and inner _, and start with a letter.")
    if name == "auto" or name in entry_points(group=GROUP).names or find_spec(f"hwqat_{name}"):
        raise UserError(f"The name {name} is taken. Choose another.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Choose another with --dir.")
    try:
        (folder / f"hwqat_{name}").mkdir(parents=True)
    except OSError as error:
        raise UserError(f"Cannot create {folder}: {error.strerror}.") from error
    for source in TEMPLATE.glob("*.in"):
        parent = folder / f"hwqat_{name}" if source.stem.endswith(".py") else folder
        text = Template(source.read_text()).substitute(name=name, api_version=API_VERSION)
        (parent / source.stem).write_text(text)
