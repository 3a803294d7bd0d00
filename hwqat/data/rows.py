"""What a row means: its format, recognised by its columns, and the text or conversation in it."""

import json
from typing import Any, get_args

from hwqat.config.schema import Columns, EvalData, RowFormat
from hwqat.data.readers import Row
from hwqat.errors import UserError

Message = dict[str, Any]

# In order of precedence: Alpaca and chat data sets often carry a `text` or `prompt` column too.
NEEDS: dict[RowFormat, tuple[str, ...]] = {
    "tokens": ("input_ids",),
    "preference": ("chosen", "rejected"),
    "chat": ("messages",),
    "alpaca": ("instruction", "output"),
    "prompt-response": ("prompt", "response"),
    "text": ("text",),
}
assert set(NEEDS) == set(get_args(RowFormat))
OTHER_NAMES = {
    "messages": ("conversations", "conversation"),
    "prompt": ("input",),
    "response": ("completion", "output"),
}
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "ipython": "tool"}


class BadRow(Exception):
    """Becomes a `UserError` that names the file and the row."""


class Layout:
    """Which column plays which part in one source, judged by its first row."""

    def __init__(self, first: Row, config: EvalData) -> None:
        self._config, format, columns = config, config.format, config.columns
        given = {part: name.strip().lower() for part, name in columns if name}
        self.mapped = {part for part, name in given.items() if name in first.values}
        self._columns = {}
        for part in Columns.model_fields:
            names = [given[part]] if part in self.mapped else [part, *OTHER_NAMES.get(part, ())]
            self._columns[part] = next(
                (name for name in names if name in first.values), given.get(part, part)
            )
        fitting = [
            name
            for name, parts in NEEDS.items()
            if format in ("auto", name) and all(self._columns[part] in first.values for part in parts)
        ]
        if not fitting:
            needs = "; ".join(
                f"{' and '.join(parts)} ({name})" for name, parts in NEEDS.items() if format in ("auto", name)
            )
            absent = "".join(f" It has no column {given[part]}." for part in given if part not in self.mapped)
            raise UserError(
                f"{first.where} has the columns {', '.join(first.values)[:300]}.{absent} Expected: {needs}.\n"
                "Map your own names with data.columns, as in data.columns.prompt=question."
            )
        self.format = max(fitting, key=lambda name: len(self.mapped.intersection(NEEDS[name])))

    def value(self, row: Row, part: str, required: bool = True) -> Any:
        value = row.values.get(self._columns[part])
        if value is None and required:
            raise BadRow(f"the column {self._columns[part]} is missing or null")
        return value

    def text(self, row: Row, part: str, required: bool = True) -> str:
        value = self.value(row, part, required)
        return "" if value is None else _text(value, self._columns[part])

    def numbers(self, row: Row, part: str, required: bool = True) -> list[int] | None:
        value = _decoded(self.value(row, part, required))
        if value is not None and not (isinstance(value, list) and all(type(item) is int for item in value)):
            raise BadRow(f"{self._columns[part]} should be a list of integers")
        return value

    def conversation(self, row: Row, response: str = "response") -> list[Message]:
        if self.format == "chat":
            turns = _messages(_decoded(self.value(row, "messages")))
        elif self.format == "alpaca":
            instruction, given = self.text(row, "instruction"), self.text(row, "input", required=False)
            plain = "\n\n".join(filter(None, [instruction, given]))
            prompt = _alpaca_prompt(instruction, given) if self._config.alpaca_prompt else plain
            turns = _turns(prompt, "user") + _turns(self.text(row, "output"), "assistant")
        else:
            turns = _turns(self.value(row, response), "assistant")
            if turns[0]["role"] == "assistant":  # else the response is a whole conversation
                turns = _turns(self.value(row, "prompt"), "user") + turns
        if self._config.system is not None:
            turns = _turns(self._config.system, "system") + [
                turn for turn in turns if turn["role"] != "system"
            ]
        elif (system := self.text(row, "system", required=False)) and turns[0]["role"] != "system":
            turns = _turns(system, "system") + turns
        for turn in turns:
            if template := getattr(self._config.templates, turn["role"], None):
                turn["content"] = template.replace("{content}", turn["content"])
        return turns


def _alpaca_prompt(instruction: str, given: str) -> str:
    """Stanford Alpaca's format (Taori et al., 2023), which models trained on it expect word for word."""
    context = ", paired with an input that provides further context" if given else ""
    sections = {"Instruction": instruction, **({"Input": given} if given else {}), "Response": ""}
    return (
        f"Below is an instruction that describes a task{context}. "
        "Write a response that appropriately completes the request."
    ) + "".join(f"\n\n### {heading}:\n{text}" for heading, text in sections.items())


def _decoded(value: Any) -> Any:
    """A CSV cell holds a list as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"{what} should be text, but is {str(value)[:40]}")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow(f"{what} holds half of a surrogate pair, which is not text") from None
    return text


def _turns(value: Any, role: str) -> list[Message]:
    if isinstance(value, list | dict):
        return _messages(value if isinstance(value, list) else [value])
    return [{"role": role, "content": _text(value, f"the {role}'s turn")}]


def _messages(value: Any) -> list[Message]:
    """OpenAI's or ShareGPT's messages, as OpenAI's."""
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise BadRow("a conversation should be a list of messages, each with a role and content")
    messages = []
    for item in value:
        message = {key.lower(): entry for key, entry in item.items() if entry is not None}
        role = str(message.get("role", message.get("from"))).lower()
        role = ROLES.get(role, role)
        if role not in ("system", "developer", "user", "assistant", "tool"):
            raise BadRow(f"a message has the role {role}; expected system, user, assistant or tool")
        content = message.get("content", message.get("value", "" if "tool_calls" in message else None))
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(_text(part["text"], "a message's content") for part in content)
        messages.append(message | {"role": role, "content": _text(content, "a message's content")})
    return messages
