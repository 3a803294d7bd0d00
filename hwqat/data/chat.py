"""Conversations to tokens through the model's own chat template, with what the model writes as labels."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from jinja2 import TemplateError

from hwqat.data.encoding import Encoding
from hwqat.data.messages import REASONING, BadRow, Conversation, Message, Turn, decoded
from hwqat.data.templates import render
from hwqat.data.turn_spans import FIELDS, Frame, Place, TurnSpans, leading_system, lost_calls

# For base models. One that learns from such rows ships with it, and is prompted as it was trained.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\n' + message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)


class ChatTokenizing:
    def __init__(self, tokenizer: Any, most: int, remark: Callable[[str], None]) -> None:
        """Tokenize rows that will be cut to `most` tokens. `remark` hears what the template changes."""
        self.turn_ends: set[int] = set()
        self._tokenizer, self._most, self._remark = tokenizer, most, remark
        self._special = set(tokenizer.added_tokens_decoder)
        self._frame: tuple[Any, Frame] | None = None
        self._fields_in_use: set[tuple[str, str]] = set()

    def encode(self, conversation: Conversation, image: str = "") -> Encoding:
        """Tokenize and label a conversation. `image` is the text that stands for an image in the turns."""
        self._check_options(conversation.options)
        options: dict[str, Any] = conversation.options | {"image": image}
        write = partial(render, self._tokenizer, **options)
        turns, text = self._accepted(conversation.turns, write)
        messages = [turn.message for turn in turns]
        setting = leading_system(messages), conversation.options
        if not self._frame or self._frame[0] != setting:
            self._frame = setting, Frame.of(write, setting[0], self._tokenizer.eos_token)
        frame = self._frame[1]
        spans = TurnSpans(write, messages, text, frame)
        self._check_texts(turns, spans, text)
        self._check_fields(messages, options, text)

        encoding, end = Encoding(self._tokenizer, text, self._most), 0
        for index, turn in enumerate(turns):
            content = turn.message.get("content", "")
            if turn.role == "assistant":
                (start, end), is_closed = spans.answer(index, end)
                if start > len(encoding.text):
                    break
                has_answer = content.strip() or turn.message.get(REASONING) or "tool_calls" in turn.message
                if turn.learnt and has_answer:
                    ends = self._learn(encoding, start, end, is_closed)
                    self.turn_ends |= {one for one in ends if self._tokenizer.decode(one) not in frame.inside}
                elif turn.learnt:
                    self._remark("An empty answer is not learnt")
            elif turn.learnt and content and (place := spans.places.get((index, "content"))):
                self._learn(encoding, place.start, place.end, is_closed=False)
            for name, skipped in turn.skipped.items():
                if place := spans.places.get((index, name)):
                    for first, last in skipped:
                        span = max(place.start, place.origin + first), min(place.end, place.origin + last)
                        encoding.label(encoding.touching(*span), learnt=False)
        return encoding

    def _accepted(self, turns: list[Turn], write: Callable[..., str]) -> tuple[list[Turn], str]:
        """Return the least changed form of the conversation that the template takes, and its text."""
        errors: list[BadRow] = []
        for form, remark in _forms(turns):
            try:
                text = write([turn.message for turn in form])
            except BadRow as error:
                errors.append(error)
                continue
            if remark:
                self._remark(remark)
            given = (call["function"]["arguments"] for turn in form for call in _calls(turn))
            arguments = next((one for one in given if one and isinstance(one, dict)), None)
            if arguments and repr(arguments) in text:  # it prints them as they are, so it expects JSON text
                with suppress(BadRow):
                    as_text = [_with_arguments(turn, as_text=True) for turn in form]
                    if repr(arguments) not in (other := write([turn.message for turn in as_text])):
                        return as_text, other
            return form, text
        calling = [index for index, turn in enumerate(turns) if _calls(turn)]
        if calling and "tool_calls" not in str(self._tokenizer.chat_template):
            raise lost_calls(calling[0])
        # A template's own words say more than a failure within it does.
        raise max(reversed(errors), key=lambda error: type(error.__cause__) is TemplateError)

    def _learn(self, encoding: Encoding, start: int, end: int, is_closed: bool) -> set[int]:
        """Label a turn, with the token that ends it. Return that token if it is a special one."""
        ids, eos = encoding.ids, self._tokenizer.eos_token_id

        def is_blank(token: int, since: int = 0) -> bool:
            first, last = encoding.offsets[token]
            return not encoding.text[max(first, since) : last].strip()

        tokens = encoding.touching(start, end)
        first, stop = tokens.start, tokens.stop
        if first >= stop:
            return set()
        if ids[first] in self._special and encoding.offsets[first][0] < start and is_blank(first, start):
            first += 1  # the prompt's last token, which swallows the space after it
        if not is_closed:
            after = next((i for i in range(stop, len(encoding.offsets)) if not is_blank(i)), None)
            if after is not None and ids[after] in self._special:
                stop, is_closed = after + 1, True
            elif after is None and encoding.is_whole and eos not in (None, ids[stop - 1]):
                self._remark(
                    "The chat template ends the last turn with nothing, so it gets an end-of-text token"
                )
                encoding.end_with(eos, stop)
                stop, is_closed = stop + 1, True
        encoding.label(slice(first, stop))
        return {ids[stop - 1]} & self._special if is_closed and end <= len(encoding.text) else set()

    def _check_options(self, options: dict[str, Any]) -> None:
        for name in options.keys() - {"tools", "documents"}:
            reserved = "messages", "image", *inspect.signature(self._tokenizer.apply_chat_template).parameters
            if name in reserved:
                raise BadRow(f"chat_template_kwargs may set the template's variables, but not {name}")
            if name not in str(self._tokenizer.chat_template):
                self._remark(f"The chat template does not use chat_template_kwargs.{name}")

    def _check_texts(self, turns: list[Turn], spans: TurnSpans, text: str) -> None:
        for (index, turn), name in product(enumerate(turns), FIELDS):
            value, place = turn.message.get(name, ""), spans.places.get((index, name))
            if not value.strip():
                continue
            what = "the assistant's reasoning" if name == REASONING else f"the text of a {turn.role} turn"
            what = what.replace("a assistant", "an assistant")
            message = f"message {index + 1}"
            if place is None and name == "content" and turn.learnt and not _calls(turn):
                raise BadRow(f"the model's chat template leaves out {message}, so it cannot be learnt")
            if place is None:
                where = " in earlier turns" if name == REASONING and index + 1 < len(turns) else ""
                self._remark(f"The chat template leaves out {what}{where}")
            elif change := _change(value, place, text):
                if turn.skipped.get(name) and place.end - place.start < len(value.strip()):
                    raise BadRow(f"the chat template changes {message}, so its parts cannot be masked")
                self._remark(f"The chat template {change} {what}")

    def _check_fields(self, messages: list[Message], options: dict[str, Any], text: str) -> None:
        """Remark on each field without which the text is the same. One that has shown its use is trusted."""
        known = ("role", "tool_calls", *FIELDS)
        fields = {(message["role"], key) for message in messages for key in message if key not in known}
        fields |= {("", key) for key in ("tools", "documents") if options.get(key)}
        for role, key in sorted(fields - self._fields_in_use):
            fewer = [message | {key: None} if message["role"] == role else message for message in messages]
            with suppress(BadRow):
                if render(self._tokenizer, fewer, **(options if role else options | {key: None})) == text:
                    owner = f"{role} messages" if role else "the row"
                    self._remark(f"The chat template does not use the {key} of {owner}")
                    continue
            self._fields_in_use.add((role, key))


def _change(value: str, place: Place, text: str) -> str | None:
    """Say what the template did to `value`, if anything. To quote it as JSON is no change."""
    if place.end - place.start == len(value):
        return None
    near = text[max(0, place.mark - 2 * len(value) - 64) : place.mark + 2 * len(value) + 64]
    if value not in near and json.dumps(value, ensure_ascii=False) in near:
        return None
    spaces = dict.fromkeys(map(ord, " \t\r\n"))
    only_space = value.strip().translate(spaces) in near.translate(spaces)
    return "changes the white space in" if only_space else "changes or leaves out a part of"


def _forms(turns: list[Turn]) -> Iterator[tuple[list[Turn], str | None]]:
    """Yield forms to try. Templates differ in their roles, and in a call's content and arguments."""
    for form, remark in _role_forms(turns):
        yield [_with_arguments(turn, as_text=False) for turn in form], remark
        if any(_calls(turn) or "content" not in turn.message for turn in form):
            filled = [replace(turn, message={"content": ""} | turn.message) for turn in form]
            for as_text, some in (False, filled), (True, form), (True, filled):
                yield [_with_arguments(turn, as_text) for turn in some], remark


def _role_forms(turns: list[Turn]) -> Iterator[tuple[list[Turn], str | None]]:
    yield turns, None
    if any(turn.role == "developer" for turn in turns):
        turns = [
            replace(turn, message=turn.message | {"role": "system"}) if turn.role == "developer" else turn
            for turn in turns
        ]
        yield turns, "The chat template refuses a developer turn, so it becomes a system turn"
    folded: list[Turn] = []
    waiting = ""
    for turn in turns:
        if turn.role == "system":
            waiting += turn.message["content"] and turn.message["content"] + "\n\n"
        elif turn.role == "user" and waiting:
            shift = len(waiting)
            skipped = [(start + shift, end + shift) for start, end in turn.skipped.get("content", [])]
            message = turn.message | {"content": waiting + turn.message["content"]}
            folded.append(Turn(message, turn.learnt, {"content": [(0, shift), *skipped]}))
            waiting = ""
        else:
            folded.append(turn)
    if not waiting and 0 < len(folded) < len(turns):
        yield folded, "The chat template refuses a system turn, so its text is folded into the next user turn"


def _calls(turn: Turn) -> list[dict[str, Any]]:
    return list(turn.message.get("tool_calls", ()))


def _with_arguments(turn: Turn, as_text: bool) -> Turn:
    calls = []
    for call in _calls(turn):
        arguments = call["function"]["arguments"]
        if not as_text:
            arguments = decoded(arguments)
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return replace(turn, message=turn.message | {"tool_calls": calls}) if calls else turn
