"""YAML text to plain values, within limits."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from hwqat.errors import UserError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to type: YAML 1.1 takes 2e-5 for text, and 030 for 24."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value} is set twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"(~|null|Null|NULL|None|)$"), None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"<<$"), ["<"])


def parse_yaml(text: str, origin: str) -> Any:
    """Parse YAML into text, None, lists and dictionaries. No tag constructs an object."""
    try:
        _check_limits(text, origin)
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        detail = str(error).replace('in "<unicode string>", ', "at ")
        raise UserError(f"{origin} is not valid YAML: {detail}") from error


def _check_limits(text: str, origin: str) -> None:
    """Measure the document with its aliases expanded, without building it."""
    count = 0
    anchored: dict[str | None, tuple[int, int]] = {}  # the values in each anchor, and their depth
    starts: list[tuple[str | None, int]] = []
    deepest = [0]  # below each open collection
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            starts.append((event.anchor, count))
            deepest.append(0)
            anchored[event.anchor] = MAX_VALUES, MAX_DEPTH  # an alias from inside it would never end
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = starts.pop(), deepest.pop() + 1
            anchored[anchor] = count - before, depth
            deepest[-1] = max(deepest[-1], depth)
        elif isinstance(event, yaml.AliasEvent):
            size, depth = anchored.get(event.anchor, (1, 0))
            count += size
            deepest[-1] = max(deepest[-1], depth)
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if len(starts) + deepest[-1] > MAX_DEPTH:
            raise UserError(f"{origin} is nested deeper than the limit of {MAX_DEPTH} levels.")
        if count > MAX_VALUES:
            raise UserError(f"{origin} expands to more than the limit of {MAX_VALUES:,} values.")


def leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is not a section, with its dotted key."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
