"""One checked config from a recipe's defaults, a file and overrides."""

import os
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from hwqat.config.text import MAX_BYTES, MAX_DEPTH, parse_yaml
from hwqat.errors import UserError

FORMAT_VERSION = 1
Config = TypeVar("Config", bound=BaseModel)


def load_config(
    schema: type[Config],
    given: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    defaults: Mapping[str, object] | None = None,
) -> Config:
    """Return the checked config from `defaults`, `given` and `overrides`, of which the later win.

    `given` is a mapping or a YAML file, with nested or dotted keys. `defaults` replace the schema's own.
    """
    settings = dict(given) if isinstance(given, Mapping) else read_file(Path(given)) if given else {}
    version = str(settings.pop("format_version", FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise UserError(f"The config has format_version {version}; this hwqat reads {FORMAT_VERSION}.")
    values = schema().model_dump()
    for key, value in [*_flatten(defaults or {}), *_flatten(settings), *map(_override, overrides)]:
        _assign(schema, values, key, value)
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise UserError(_explain(schema, error)) from None


def check_keys(schema: type[BaseModel], settings: Mapping[str, Any], overrides: Sequence[str]) -> None:
    """Refuse a key that the schema lacks. Unlike checking the values, this never imports torch."""
    for key, value in [*_flatten(settings), *map(_override, overrides)]:
        if key != "format_version":
            _assign(schema, {}, key, value)


def with_values(config: Config, settings: Mapping[str, object]) -> Config:
    """Return the config with other values, which go by SECTION.KEY and are not validated."""
    for key, value in settings.items():
        section, _, name = key.partition(".")
        changed = getattr(config, section).model_copy(update={name: value})
        config = config.model_copy(update={section: changed})
    return config


def given_keys(settings: Mapping[str, Any], overrides: Sequence[str]) -> frozenset[str]:
    """Return the dotted keys that the user set."""
    return frozenset(key for key, _ in (*_flatten(settings), *map(_override, overrides)))


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"The config {path} is not UTF-8 text. Save it with that encoding.") from error
    if len(text) > MAX_BYTES:
        raise UserError(f"The config {path} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    settings = parse_yaml(text, str(path))
    if not isinstance(settings, dict | None):
        raise UserError(f"The config {path} should be lines of `key: value`.")
    return settings or {}


def section_of(field: FieldInfo) -> type[BaseModel] | None:
    """Return the section that a field holds, if it is one."""
    options = field.annotation, *get_args(field.annotation)
    return next((one for one in options if isinstance(one, type) and issubclass(one, BaseModel)), None)


def fields(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every dotted key with its field, sections included."""
    for name, field in schema.model_fields.items():
        yield prefix + name, field
        if section := section_of(field):
            yield from fields(section, f"{prefix}{name}.")


def _flatten(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    if prefix.count(".") > MAX_DEPTH:
        raise UserError(f"The config is nested deeper than the limit of {MAX_DEPTH} levels.")
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple):
            yield f"{prefix}{key}", [_plain(item) for item in value]
        else:
            yield f"{prefix}{key}", _plain(value)


def _plain(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _override(argument: str) -> tuple[str, str | None]:
    key, equals, value = argument.partition("=")
    if not equals or not key:
        raise UserError(f"Expected KEY=VALUE, such as train.steps=100, but got {argument!r}.")
    return key, None if value in ("null", "None") else value


def _assign(schema: type[BaseModel], values: dict[str, Any], key: str, value: object) -> None:
    known = dict(fields(schema))
    if key not in known:
        raise UserError(f"Unknown key {key}. {_nearest(key, list(known))}")
    *sections, name = key.split(".")
    for section in sections:
        values[section] = values.get(section) or {}
        values = values[section]
    if section_of(known[key]):
        if value not in (None, {}):
            example = next(other for other in known if other.startswith(f"{key}."))
            raise UserError(f"{key} is a section. Set the keys in it, such as {example}.")
        if value == {}:
            value = values.get(name) or {}
        elif type(None) not in get_args(known[key].annotation):
            return  # a heading whose lines are all commented out
    if isinstance(value, str) and value.lower() in get_args(known[key].annotation):
        value = value.lower()  # one of the key's choices, as in AdamW
    values[name] = value


def _nearest(key: str, known: list[str]) -> str:
    if key == "device":
        return "Pass it as --device."
    same_ending = [other for other in known if other.endswith("." + key)]
    nearest = same_ending or get_close_matches(key, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else "`hwqat recipes show RECIPE` lists the keys."


def _explain(schema: type[BaseModel], error: ValidationError) -> str:
    known = dict(fields(schema))
    problems: dict[str, str] = {}
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        while path and ".".join(path) not in known:  # list indexes and the members of a union
            path.pop()
        key, message = ".".join(path), problem["msg"].removeprefix("Value error, ")
        message += "" if message.endswith((".", "?")) else "."
        if not key or section_of(known[key]):
            problems[key] = message
        elif key in problems and problem["type"] == "literal_error":
            problems[key] = problems[key][:-1] + message.replace("Input should be", ", or")
        else:
            problems.setdefault(key, f"{key}={problem['input']!r}: {message.removeprefix('Input ')}")
    return "\n".join(problems.values())
