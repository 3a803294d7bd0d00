"""A torchtune config with its overrides applied, from which keys are taken one by one."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from hwqat.config.text import MAX_BYTES, MAX_DEPTH, MAX_VALUES, leaves, parse_yaml
from hwqat.errors import UserError

COMPONENT = "_component_"
REFERENCE = re.compile(r"\$\{([^${}]+)\}")


def is_torchtune(settings: Mapping[str, Any]) -> bool:
    return any(isinstance(value, Mapping) and COMPONENT in value for value in settings.values())


class Document:
    """Translation takes each key, to honour it or to say what replaces it. What is left is refused."""

    def __init__(self, settings: Mapping[str, Any], overrides: Sequence[str]) -> None:
        self._tree = _copy(settings)
        for override in overrides:
            self._override(override)
        self._budget = MAX_VALUES
        self._referred: set[str] = set()
        self._left = dict(leaves(self._tree))
        self.native: dict[str, Any] = {}
        self.notes: list[str] = []

    def interpolate(self) -> None:
        """Resolve the `${...}` references. Call it before any key is taken."""
        self._measure(self._tree, 0)
        try:
            self._left = dict(leaves(OmegaConf.to_container(OmegaConf.create(self._tree), resolve=True)))  # type: ignore[arg-type]
        except OmegaConfBaseException as error:
            raise UserError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from error

    def peek(self, key: str) -> Any:
        return self._left.get(key)

    def take(self, key: str, default: Any = None) -> Any:
        value = self._left.pop(key, None)
        return default if value is None else value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.take(key, default)
        try:
            return TypeAdapter(bool).validate_python(value)
        except ValidationError:
            raise UserError(f"{key}={value!r}: should be True or False.") from None

    def component(self, section: str) -> str | None:
        """Take a section's component, and return the last part of its name. A section may also be null."""
        name = self.take(f"{section}.{COMPONENT}") or self.take(section)
        return name and str(name).rpartition(".")[2]

    def under(self, *keys: str) -> list[str]:
        """Return the keys not yet taken that are one of `keys` or lie within it."""
        return [key for key in self._left if any(f"{key}.".startswith(f"{one}.") for one in keys)]

    def honour(self, key: str, native: str, default: Any = None) -> None:
        if (value := self.take(key, default)) is not None:
            self.native[native] = value

    def note(self, text: str) -> None:
        self.notes.append(text)

    def replace(self, by: str, *keys: str) -> None:
        """Take `keys`, and if any was set, say what happens in their place."""
        present = [one for one in keys if any([self.take(key) is not None for key in self.under(one)])]  # noqa: C419
        if present:
            self.notes.append(f"{', '.join(present)}: {by}.")

    def refuse(self, reason: str, *keys: str, unless: str | None = None) -> None:
        """Take `keys`, which must be unset or have the value `unless`."""
        for key in self.under(*keys):
            if self.take(key) not in (None, unless):
                raise UserError(f"{key.removesuffix('.' + COMPONENT)} cannot be honoured: {reason}.")

    def left(self) -> list[str]:
        """Return the keys that nothing has used, not even as a variable in `${...}`."""
        return [key for key in self._left if key not in self.under(*self._referred)]

    def _override(self, override: str) -> None:
        key, equals, text = override.partition("=")
        if not key.lstrip("~") or not (equals or key.startswith("~")):
            raise UserError(f"Expected KEY=VALUE or ~KEY, but got {override!r}.")
        *path, name = key.removeprefix("~").split(".")
        node: Any = self._tree
        for part in path:
            if node.get(part) is None:
                node[part] = {}
            if not isinstance(node[part], dict):
                raise UserError(f"Cannot override {key}, because {part} is not a section.")
            node = node[part]
        if key.startswith("~"):
            if name not in node:
                raise UserError(f"{key}: the config has no such key to remove.")
            del node[name]
        elif text in ("None", "null"):
            node[name] = None
        elif text.startswith(("[", "{")) and path[:1] != ["prompt"] and name != "prompt":
            node[name] = _copy(parse_yaml(text, key))
        elif isinstance(node.get(name), dict) and COMPONENT in node[name]:
            node[name][COMPONENT] = text
        else:
            node[name] = text

    def _measure(self, value: Any, depth: int) -> None:
        """Spend the budget on a value with its references expanded, which OmegaConf does without a limit."""
        self._budget -= 1 + len(value) * MAX_VALUES // MAX_BYTES if isinstance(value, str) else 1
        if depth > MAX_DEPTH or self._budget < 0:
            raise UserError("The config's ${...} references form a cycle, or expand past the limit.")
        parts = value if isinstance(value, list) else list(value.values()) if isinstance(value, dict) else []
        if isinstance(value, str):
            names = [name.strip() for name in REFERENCE.findall(value) if not name.startswith("oc.env:")]
            try:
                parts = [reduce(getitem, name.split("."), self._tree) for name in names]
            except (KeyError, TypeError):
                raise UserError(f"{value} refers to a key that the config does not have.") from None
            if "${" in REFERENCE.sub("", value):
                raise UserError(f"{value} has one reference inside another, or one that is not closed.")
            self._referred.update(names)
        for part in parts:
            self._measure(part, depth + 1)


def _copy(value: Any) -> Any:
    """Return a copy without shared anchors, and with a list of components as a section numbered from 0."""
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    return {str(key): _copy(item) for key, item in value.items()} if isinstance(value, Mapping) else value
