"""Messages and tools as OpenAI, TRL, Axolotl and ShareGPT write them, in the form that templates take."""

import json
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from hwqat.errors import first_few

Message = dict[str, Any]
Span = tuple[int, int]

ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "ipython", "observation", "function", "function_response"), "tool"),
}
# transformers gives a template this field under the other names that it may read.
REASONING = "reasoning_content"
FLAGS = ("train", "training", "weight")
TEXT_PART = re.compile(r"(\w+_)?text|refusal|thinking|reasoning")
IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE = "\U0010fffc"  # a private-use character, which stands for an image in a turn's content


class BadRow(Exception):
    """A fault in one row. It becomes a `UserError` that names the file and the row."""


@dataclass(frozen=True)
class Turn:
    message: Message
    learnt: bool | None = None
    """Whether the turn is learnt. None until the data or the row's format has decided."""
    skipped: dict[str, list[Span]] = field(default_factory=dict)
    """The characters of its content or reasoning that are not learnt, though the turn is."""
    images: tuple[dict[str, Any], ...] = ()
    """The part that each `IMAGE` in its content came from."""

    @classmethod
    def of(cls, role: str, content: Any) -> "Turn":
        return cls({"role": role, "content": as_text(content, f"the {role}'s turn")})

    @property
    def role(self) -> str:
        return str(self.message["role"])

    def by_default(self, learnt: bool) -> "Turn":
        return replace(self, learnt=learnt) if self.learnt is None else self

    def wrapped(self, template: str) -> "Turn":
        """Return the turn with its content where `template` has {content}."""
        if self.message.get("tool_calls") and not self.message.get("content"):
            return self
        shift, content = template.index("{content}"), self.message.get("content", "")
        moved = [(start + shift, end + shift) for start, end in self.skipped.get("content", [])]
        message = self.message | {"content": template.replace("{content}", content)}
        return replace(self, message=message, skipped=self.skipped | {"content": moved})

    def replacing(self, old: str, new: str) -> "Turn":
        """Return the turn with `old` replaced by `new` in its content."""
        if old not in (content := self.message.get("content", "")):
            return self

        def moved(at: int) -> int:
            return len(content[:at].replace(old, new))

        spans = [(moved(start), moved(end)) for start, end in self.skipped.get("content", [])]
        message = self.message | {"content": content.replace(old, new)}
        return replace(self, message=message, skipped=self.skipped | {"content": spans})


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    options: dict[str, Any] = field(default_factory=dict)
    """What the template gets besides the messages, such as `tools`."""


def decoded(value: Any) -> Any:
    """Return JSON text decoded, and anything else as it is. A CSV cell holds a list or object as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_text(value: Any, what: str) -> str:
    is_number = type(value) is int or (isinstance(value, float) and math.isfinite(value))
    if not (isinstance(value, str) or is_number):
        raise BadRow(f"{what} should be text, but is {str(value)[:40]}")
    return str(value)


def as_objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Return one object, or a list of them, as a list."""
    value = decoded(value)
    items = [decoded(item) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{what} should be a list of JSON objects, but is {str(value)[:40]}")
    return items


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = [_function(tool, "a tool") for tool in as_objects(value, "tools")]
    for tool in tools:
        if "parameters" in tool["function"]:
            tool["function"]["parameters"] = decoded(tool["function"]["parameters"])
    return tools


def read_turns(value: Any) -> list[Turn]:
    items = as_objects(value, "a conversation")
    if not items:
        raise BadRow("a conversation should be a list of messages, each with a role and content")
    return [_turn(one) for item in items for one in _messages(item)]


def joined(parts: list[dict[str, Any]], flags: tuple[str, ...]) -> tuple[str, list[tuple[Span, bool | None]]]:
    """Return the text of `parts`, and for each its span there and whether it says that it is learnt."""
    texts, spans, end = [], [], 0
    for part in parts:
        text = _take(dict(part), "text", "content", "value", "refusal", "thinking")
        if text is None or not TEXT_PART.fullmatch(str(part.get("type") or "text")):
            kind = part.get("type")
            raise BadRow(f"a part of type {kind} has no text, and hwqat reads only text and images")
        texts.append(as_text(text, "a part's text"))
        start, end = end, end + len(texts[-1])
        spans.append(((start, end), _flag(_take(dict(part), *flags))))
    return "".join(texts), spans


def _messages(item: dict[str, Any]) -> list[dict[str, Any]]:
    """Return an item's messages. In the Cauldron and FineVision it is an exchange, with its `source`."""
    if item.keys() - {"source"} != {"user", "assistant"}:
        return [item]
    return [{"role": role, "content": item[role]} for role in ("user", "assistant")]


def _turn(item: dict[str, Any]) -> Turn:
    message = {key.lower(): value for key, value in item.items() if value is not None}
    if not {"role", "from"} & set(message):
        raise BadRow(f"each message needs a role, but one has the keys {first_few(list(message), 8)}")
    role = str(_take(message, "role", "from")).strip().lower()
    if role not in ROLES:
        raise BadRow(f"a message has the role {role}; expected system, user, assistant or tool")
    learnt, detail = _flag(_take(message, *FLAGS)), _take(message, "train_detail", "training_detail")
    content = _take(message, "content", "value", "refusal")
    reasoning = _take(message, REASONING, "thinking", "reasoning")
    calls = _take(message, "tool_calls", "function_call")
    if role == "function_call" and not calls:
        calls, content = content, None
    if calls and (calls := as_objects(calls, "a tool call")):
        if ROLES[role] != "assistant":
            raise BadRow(f"a message of the {role} has tool calls, which only the assistant can make")
        message["tool_calls"] = [_call(call) for call in calls]
    images: tuple[dict[str, Any], ...] = ()
    if _are_parts(content, or_any_objects=ROLES[role] != "tool"):
        images = tuple(filter(_is_image, content))
        content = [{"text": IMAGE} if _is_image(part) else part for part in content]
        thoughts = [part for part in content if part.get("type") in ("thinking", "reasoning")]
        if thoughts and not reasoning:
            reasoning, content = thoughts, [part for part in content if part not in thoughts]
    elif ROLES[role] == "tool" and isinstance(content, dict | list | bool):
        content = json.dumps(content, ensure_ascii=False, default=str)

    if content is None and not calls and not reasoning:
        raise BadRow(f"the content of a message of the {role} is missing or null")
    flagged = {}
    for name, value in ("content", content), (REASONING, reasoning):
        if _are_parts(value, or_any_objects=True):
            message[name], flagged[name] = joined(value, FLAGS)
        elif value is not None:
            message[name] = as_text(value, f"a message's {name}")
    if detail:
        flagged["content"] = _detailed(as_objects(detail, "train_detail"), len(message.get("content", "")))
    unflagged = ROLES[role] == "assistant" if learnt is None else learnt
    skipped = {
        name: [span for span, flag in spans if not (unflagged if flag is None else flag)]
        for name, spans in flagged.items()
        if any(flag is not None for _, flag in spans)
    }
    flags = [flag for spans in flagged.values() for _, flag in spans]
    if True in flags:
        learnt = True
    elif set(flags) == {False} and not calls and set(flagged) >= {"content", REASONING} & set(message):
        learnt = False
    return Turn({"role": ROLES[role]} | message, learnt, skipped, images)


def _is_image(part: dict[str, Any]) -> bool:
    return part.get("type", "image" if part.get("image") else None) in IMAGE_PARTS


def _take(message: dict[str, Any], *names: str) -> Any:
    """Remove and return the first of `names` that has a value. Drop any that repeat it or are empty."""
    values = [message[name] for name in names if message.get(name) is not None]
    value = next((value for value in values if value not in ("", [])), values[0] if values else None)
    for name in names:
        if message.get(name) in (value, "", []):
            message.pop(name, None)
    return value


def _are_parts(value: Any, or_any_objects: bool) -> bool:
    """Return whether `value` is a list of content parts. A tool's result may list objects of its own."""
    if not (isinstance(value, list) and all(isinstance(part, dict) for part in value)):
        return False
    kinds = ("text", "image", "image_url")
    return or_any_objects or (bool(value) and all(part.get("type") in kinds for part in value))


def _flag(value: Any) -> bool | None:
    if (value := decoded(value)) not in (None, 0, 1):
        raise BadRow(f"train, weight and label should be true or false, or 1 or 0, but one is {value!r:.40}")
    return None if value is None else bool(value)


def _detailed(details: list[dict[str, Any]], length: int) -> list[tuple[Span, bool | None]]:
    """Return the spans of Axolotl's details. Offsets include their end, and uncovered text is not learnt."""
    if not all(type(one.get(key)) is int for one in details for key in ("begin_offset", "end_offset")):
        raise BadRow("each train_detail needs the integers begin_offset and end_offset")
    spans: list[tuple[Span, bool | None]] = []
    done = 0
    for one in sorted(details, key=lambda one: one["begin_offset"]):
        start, end = min(one["begin_offset"], length), min(one["end_offset"] + 1, length)
        spans += [((done, start), False), ((start, end), bool(_flag(one.get("train"))))]
        done = max(done, end)
    return [(span, flag) for span, flag in (*spans, ((done, length), False)) if span[0] < span[1]]


def _function(item: dict[str, Any], what: str) -> dict[str, Any]:
    """Return a tool or a call with its function one level down, as OpenAI nests it."""
    if "function" not in item:
        outer = {"type": "function"} | {key: item[key] for key in ("id",) if key in item}
        item = outer | {"function": {key: value for key, value in item.items() if key not in outer}}
    function = decoded(item["function"])
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRow(f"{what} needs the name of its function")
    return item | {"function": dict(function)}


def _call(item: dict[str, Any]) -> dict[str, Any]:
    """Return a checked call. Its arguments keep their form until it is known what the template takes."""
    call = _function(item, "a tool call")
    function = call["function"]
    function["arguments"] = _take(function, "arguments", "parameters", "args", "input") or {}
    others = [key for key, value in function.items() if value and key not in ("name", "arguments")]
    if others and not function["arguments"]:
        raise BadRow(f"the call of {function['name']} has {first_few(others)}, and no arguments")
    if not isinstance(decoded(function["arguments"]), dict):
        raise BadRow(f"the arguments of the call of {function['name']} are not a JSON object")
    return call
