"""What a row means: its format, recognised by its columns, and the text, tokens or conversation in it."""

import math
import re
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, get_args

from hwqat.config.schema import EvalData, RowFormat
from hwqat.data import messages
from hwqat.data.messages import BadRow, Conversation, Turn, as_objects, as_text, decoded, read_turns
from hwqat.data.readers import Row
from hwqat.data.samples import IGNORE, Sample
from hwqat.errors import UserError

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
    "prompt": ("instruction", "input"),
    "response": ("completion", "output"),
    "chosen": ("preferred_output", "preferred_completion"),
    "rejected": ("non_preferred_output", "non_preferred_completion"),
    "text": ("segments",),
    "system": ("system_prompt",),
    "tools": ("functions",),
    "label": ("kto_tag",),
    "images": ("image",),
}
MASKS = ("attention_mask", "completion_mask", "assistant_masks")
MESSAGES_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")


def recognise(first: Row, config: EvalData) -> RowFormat:
    """Return a file's format, judged by its first row."""
    columns = Fields(first, config, "text")
    allowed = {name: parts for name, parts in NEEDS.items() if config.format in ("auto", name)}
    fitting = [name for name, parts in allowed.items() if all(map(columns.has, parts))]
    if not fitting:
        needs = "; ".join(f"{' and '.join(parts)} ({name})" for name, parts in allowed.items())
        unmapped = (name for part, name in config.columns if name and part not in columns.mapped)
        absent = "".join(f" It has no column {name}." for name in unmapped)
        header = " The column names must be on the first line, with no title above them."
        raise UserError(
            f"{first.where} has the columns {', '.join(first.values)[:300]}.{absent} Expected: {needs}.\n"
            "Map your own names with data.columns, as in data.columns.prompt=question."
            + (header if first.from_table else "")
        )
    return max(fitting, key=lambda name: len(columns.mapped.intersection(NEEDS[name])))


class Fields:
    """A row's values by the part that they play. It knows which of them were never asked for."""

    def __init__(self, row: Row, config: EvalData, format: RowFormat) -> None:
        self.format = format
        self._config, self._from_table = config, row.from_table
        self._values: dict[str, Any] = dict(row.values)
        given = {part: name.strip().lower() for part, name in config.columns if name}
        self._given: dict[str, str] = {part: name for part, name in given.items() if name in row.values}
        self.mapped = set(self._given)
        self._used: set[str] = set()
        inner = decoded(self._values.get("input")) if format == "preference" else None
        if isinstance(inner, dict) and "messages" in inner:  # OpenAI keeps a pair's prompt and tools there
            del self._values["input"]
            self._values |= inner

    def has(self, part: str) -> bool:
        return self._column(part) in self._values

    def unused(self) -> list[str]:
        return [name for name, value in self._values.items() if name not in self._used and _is_filled(value)]

    def is_undesirable(self) -> bool:
        """Return whether the row is labelled as an answer to avoid, as in unpaired preference data."""
        name = self._column("label")
        label = str(self._values.get(name)).lower()
        if self.format in ("text", "tokens", "preference") or name in self._given.values():
            return False
        if label in ("true", "false"):
            self._used.add(name)
        return label == "false"

    def value(self, part: str, required: bool = True) -> Any:
        """Return a part's value, or None for an optional column that is empty."""
        name = self._column(part)
        self._used.add(name)
        value = self._values.get(name)
        if required and (value is None or _is_nan(value)):
            raise BadRow(f"the column {name} is {'missing or null' if value is None else 'NaN'}")
        return value if required or _is_filled(value) else None

    def text(self, part: str, required: bool = True) -> str:
        value = self.value(part, required)
        return "" if value is None else as_text(value, self._column(part))

    def images(self) -> list[Any]:
        value = decoded(self.value("images", required=False))
        return value if isinstance(value, list) else [] if value is None else [value]

    def segments(self) -> list[dict[str, Any]] | None:
        return as_objects(self.value("text"), "segments") if self._column("text") == "segments" else None

    def tokens(self, vocabulary: int) -> list[Sample]:
        """Return the samples of a row of token ids. There are several if the row was packed."""
        ids = self._numbers("input_ids", required=True) or []
        lists = {part: self._numbers(part) for part in ("labels", "position_ids", *MASKS)}
        for part, numbers in lists.items():
            if numbers is not None and len(numbers) != len(ids):
                raise BadRow(f"there are {len(numbers)} {part} for {len(ids)} input_ids")
        labels = lists["labels"] or ids
        for token in (*ids, *(label for label in labels if label != IGNORE)):
            if not 0 <= token < vocabulary:
                raise BadRow(f"the token id {token} is outside the model's vocabulary of {vocabulary}")
        for mask in filter(None, map(lists.get, MASKS)):
            labels = [label if on else IGNORE for label, on in zip(labels, mask, strict=True)]
        starts = [i for i, position in enumerate(lists["position_ids"] or ()) if i and not position]
        if lengths := self._numbers("seq_lengths"):
            if sum(lengths) != len(ids) or min(lengths) < 1:
                raise BadRow(f"seq_lengths do not add up to the {len(ids)} input_ids")
            starts = list(accumulate(lengths[:-1]))
        # Padding on the right may stay, because a causal model does not look ahead.
        seen = lists["attention_mask"] or [1] * len(ids)
        last = max((i for i, on in enumerate(seen) if on), default=0)
        kept = (
            [i for i in range(start, end) if seen[i] or i > last]
            for start, end in pairwise([0, *(start for start in starts if seen[start]), len(ids)])
        )
        return [Sample.of([ids[i] for i in part], [labels[i] for i in part]) for part in kept]

    def is_bare_pair(self) -> bool:
        """Return whether chosen and rejected are two whole texts, which begin with the same prompt."""
        texts = all(isinstance(self._cell(side), str) for side in NEEDS["preference"])
        return texts and not self.has("prompt") and not self.has("messages")

    def conversation(self, response: str = "response") -> Conversation:
        """Return the turns, each marked as learnt or not. `response` is the part that holds the answer."""
        config = self._config
        turns = self._history() + self._exchange(response)
        if config.system is not None:
            turns = [Turn.of("system", config.system)] + [turn for turn in turns if turn.role != "system"]
        elif turns[0].role != "system" and (system := self.text("system", required=False)):
            turns = [Turn.of("system", system), *turns]
        last_input = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=-1)
        for index, turn in enumerate(turns):
            if template := getattr(config.templates, turn.role, None):
                turn = turn.wrapped(template)
            is_answer = turn.role == "assistant" and (self.format != "preference" or index > last_input)
            turns[index] = turn.by_default(is_answer or (turn.role == "user" and config.train_on_input))
        options = decoded(self.value("chat_template_kwargs", required=False)) or {}
        if not isinstance(options, dict):
            raise BadRow("chat_template_kwargs should be a JSON object")
        if tools := self._tools():
            options = {"tools": tools} | options
        return Conversation(turns, options)

    def _exchange(self, response: str) -> list[Turn]:
        if self.format == "chat":
            return read_turns(self.value("messages"))
        if self.format == "alpaca":
            instruction, given = self.text("instruction"), self.text("input", required=False)
            plain = "\n\n".join(filter(None, [instruction, given]))
            question = _alpaca_prompt(instruction, given) if self._config.alpaca_prompt else plain
            return [Turn.of("user", question), Turn.of("assistant", self.text("output"))]
        answer = self._turns(response, "assistant")
        if answer[0].role not in ("assistant", "tool") and self._holds_prompt(answer):
            return answer
        if self.format == "preference" and self.has("messages") and not self.has("prompt"):
            prompt = read_turns(self.value("messages"))
        else:
            prompt = self._turns("prompt", "user")
        is_apart = self._column("input") not in map(self._column, ("prompt", "system", response))
        has_text = isinstance(self._values.get(self._column("input")), str | int | float)
        if is_apart and has_text and prompt[-1].role == "user" and (more := self.text("input", False)):
            content = "\n\n".join(filter(None, [prompt[-1].message["content"], more]))
            prompt[-1] = replace(prompt[-1], message=prompt[-1].message | {"content": content})
        if not self._config.train_on_input:
            prompt = [turn.by_default(False) for turn in prompt]
        return prompt + answer

    def _holds_prompt(self, answer: list[Turn]) -> bool:
        """Return whether `answer` is the whole conversation. A prompt that it lacks stays unused."""
        name, whole = self._column("prompt"), [turn.message for turn in answer]
        value = self._in_cell(name)
        if not _is_filled(value):
            return True
        prompt = [{"role": "user", "content": value}]
        if is_listed := isinstance(value, list):
            prompt = [turn.message for turn in read_turns(value)]
        rest = iter(whole)
        if all(message in rest for message in prompt):
            self._used.add(name)
        return not is_listed or prompt[-1] in whole

    def _tools(self) -> list[dict[str, Any]]:
        """Return the row's tools. A column with no object in it, such as "hammer, saw", stays unused."""
        value = decoded(self._values.get(self._column("tools")))
        if _is_filled(value) and "{" not in str(value):
            return []
        return messages.read_tools(decoded(self.value("tools", required=False)) or [])

    def _history(self) -> list[Turn]:
        """Return LLaMA-Factory's earlier exchanges. A `history` of another shape stays unused."""
        pairs = decoded(self._values.get("history"))
        if self.format == "chat" or not isinstance(pairs, list):
            return []
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            return []
        self._used.add("history")
        return [Turn.of(*turn) for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]

    def _column(self, part: str) -> str:
        if part in self._given:
            return self._given[part]
        others = (name for name in OTHER_NAMES.get(part, ()) if name not in self._given.values())
        names = [name for name in (part, *others) if name in self._values]
        return next((name for name in names if self._values[name] is not None), names[0] if names else part)

    def _cell(self, part: str) -> Any:
        self.value(part)
        return self._in_cell(self._column(part))

    def _in_cell(self, name: str) -> Any:
        """Return a cell, decoded if it is JSON for a list of messages or, in a table, for a single one."""
        inner = decoded(value := self._values.get(name))
        first = inner[0] if isinstance(inner, list) and inner else inner if self._from_table else None
        if isinstance(first, dict) and ({"role", "from"} & set(first)):
            return inner if {"content", "value", "tool_calls"} & set(first) else value
        if self._from_table and isinstance(inner, str) and MESSAGES_IN_A_CELL.match(inner):
            raise BadRow(f"{name} looks like a list of messages, but is not valid JSON")
        return value

    def _turns(self, part: str, role: str) -> list[Turn]:
        value = self._cell(part)
        return read_turns(value) if isinstance(value, list | dict) else [Turn.of(role, value)]

    def _numbers(self, part: str, required: bool = False) -> list[int] | None:
        value = decoded(self.value(part, required))
        kinds = (int, bool) if part in MASKS else (int,)
        if value is not None and not (isinstance(value, list) and all(type(item) in kinds for item in value)):
            raise BadRow(f"{self._column(part)} should be a list of integers")
        return value


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _is_filled(value: Any) -> bool:
    """Return whether a cell has a value. pandas writes NaN for one that is missing."""
    return value not in (None, "", [], {}) and not _is_nan(value)


def _alpaca_prompt(instruction: str, given: str) -> str:
    """Return Stanford Alpaca's prompt (Taori et al., 2023), which its models expect word for word."""
    context = ", paired with an input that provides further context" if given else ""
    sections = {"Instruction": instruction, **({"Input": given} if given else {}), "Response": ""}
    return (
        f"Below is an instruction that describes a task{context}. "
        "Write a response that appropriately completes the request."
    ) + "".join(f"\n\n### {heading}:\n{text}" for heading, text in sections.items())
