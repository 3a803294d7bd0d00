"""A config as YAML that loads back to the same config."""

import json
import re
from collections.abc import Iterator

import yaml
from pydantic import BaseModel

from hwqat.config.loading import FORMAT_VERSION, section_of


def to_yaml(config: BaseModel) -> str:
    """Return the config as YAML, with every key below its documentation."""
    return "\n".join([f"format_version: {FORMAT_VERSION}", *_lines(config, "")]) + "\n"


def key_help(config: BaseModel, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each KEY=VALUE of the config with its documentation, also in a section that is turned off."""
    for name, field in type(config).model_fields.items():
        value, section = getattr(config, name), section_of(field)
        if not isinstance(value, BaseModel):
            yield f"{prefix}{name}={_value(value)}", " ".join((field.description or "").split())
        if section:
            yield from key_help(value or section(), f"{prefix}{name}.")


def _lines(config: BaseModel, indent: str) -> Iterator[str]:
    for name, field in type(config).model_fields.items():
        value = getattr(config, name)
        if not indent and section_of(field):
            yield ""
        if field.description:
            yield f"{indent}# {' '.join(field.description.split())}"
        if isinstance(value, BaseModel):
            yield f"{indent}{name}:"
            yield from _lines(value, indent + "  ")
        else:
            yield f"{indent}{name}: {_value(value)}"


def _value(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str):
        if re.fullmatch(r"[A-Za-z/][\w./-]*", value) and value != "None" and yaml.safe_load(value) == value:
            return value
        return yaml.safe_dump(value, default_style='"', width=1 << 30, allow_unicode=True).strip()
    return yaml.safe_dump(value).splitlines()[0] if isinstance(value, float) else json.dumps(value)
