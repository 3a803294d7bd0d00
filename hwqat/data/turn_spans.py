"""Where each turn stands in the text that a chat template wrote.

Few templates mark their turns, and many write the start of a conversation otherwise than the whole. So the
whole is rendered once more with a number inside each text, which shows where that text went. What the
template puts around a turn is taken from a few messages at a time, so the work grows with the turns' count.
"""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from hwqat.data.messages import REASONING, BadRow, Message, Span

Render = Callable[[list[Message], bool], str]
"""Messages to text, with the generation prompt or without."""

# Digits, which no filter escapes or changes in case.
MARK = "9081726354453627"
NUMBERED_MARK = re.compile(MARK + r"(\d{9})")
FIELDS = (REASONING, "content")
# Templates look for tags and for switches such as /no_think, so a mark stays clear of both.
PLAIN_CHARACTER = re.compile(r"<[^<>]*>|/\w+|(\S)")
OPEN_TAG = re.compile(r"[<\[][^>\]]*\Z")
QUESTION, ANSWER, FOLLOW_UP = (
    {"role": role, "content": f"{MARK}x{name}"}
    for role, name in (("user", "q"), ("assistant", "a"), ("user", "f"))
)


@dataclass(frozen=True)
class Place:
    """Where a message's text is. Between `start` and `end` it is there unchanged."""

    start: int
    end: int
    mark: int
    origin: int
    """Where its first character would be if none were changed."""


@dataclass(frozen=True)
class Frame:
    """What a template writes around a plain answer."""

    prompt: str
    """The generation prompt."""
    header: str
    """As much of the generation prompt as earlier answers have too."""
    closing: str
    """The end of a turn. It is empty if the next turn's first token serves as that."""
    epilogue: str
    """What follows `closing` at the end of a conversation."""
    inside: str
    """What stands between an answer's reasoning and its text, where the model must not stop."""

    @classmethod
    def of(cls, render: Render, system: list[Message], eos: str | None) -> "Frame":
        def after(message: Message, *messages: Message, prompt: bool = False) -> str:
            text = _if_accepted(render, [*system, *messages], prompt)
            return text.partition(message["content"])[2].partition(MARK)[0]

        bare, prompted = after(QUESTION, QUESTION), after(QUESTION, QUESTION, prompt=True)
        before = after(QUESTION, QUESTION, ANSWER, FOLLOW_UP) or after(QUESTION, QUESTION, ANSWER)
        prompt = prompted[_shared(bare, prompted) :]
        if not prompt and (role := before.removeprefix(bare)).strip() and role[-1].isspace():
            prompt = role  # the template names the role, but has no generation prompt to do so
        header = prompt[: _longest(len(prompt), lambda size: prompt[:size] in before)]

        last, between = after(ANSWER, QUESTION, ANSWER), after(ANSWER, QUESTION, ANSWER, FOLLOW_UP)
        closing = last[: _shared(last, between)]
        if eos and eos in closing:
            closing = closing[: closing.index(eos) + len(eos)]
        elif closing != last:  # the two part within a later tag, such as the next role's
            closing = "".join(OPEN_TAG.sub("", closing).split()[:1]) or last
            if bare == prompted and ">" in closing:  # it always ends by opening the assistant's turn
                closing = closing[: closing.index(">") + 1]
        closing = closing.strip()
        thought = {"content": f"{MARK}xr"}
        inside = after(thought, QUESTION, ANSWER | {REASONING: thought["content"]})
        return cls(prompt, header, closing, last.partition(closing)[2] if closing else last, inside)


class TurnSpans:
    def __init__(self, render: Render, messages: list[Message], text: str, frame: Frame) -> None:
        """Find each message in `text`, which is what `render` made of `messages`."""
        self._render, self._messages, self._text, self._frame = render, messages, text, frame
        self._system = leading_system(messages)
        self._marked = [dict(message) for message in messages]
        cuts = {}
        for index, message in enumerate(messages):
            for name in FIELDS:
                value = message.get(name, "")
                if value.strip() or (name == "content" and message["role"] in ("user", "tool")):
                    cut = _mark_position(value)
                    cuts[_number(index, name)] = index, name, cut
                    self._marked[index][name] = f"{value[:cut]}{MARK}{_number(index, name)}{value[cut:]}"
        self.places: dict[tuple[int, str], Place] = {}
        """Each text's place, by message and field. One that the template leaves out has none."""
        pieces, at = NUMBERED_MARK.split(render(self._marked, False)), 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            at = self._past(piece, at)
            if number in cuts:
                index, name, cut = cuts[number]
                value = messages[index][name]
                start = at - _shared(value[:cut][::-1], text[max(0, at - cut) : at][::-1])
                end = at + _shared(value[cut:], text[at : at + len(value) - cut])
                self.places.setdefault((index, name), Place(start, end, at, at - cut))
        # A turn ends before the next one's text. A system message may have been moved anywhere.
        self._limits = [len(text)] * len(messages)
        for index in range(len(messages) - 1, 0, -1):
            starts = [] if messages[index]["role"] == "system" else [one.start for one in self._own(index)]
            self._limits[index - 1] = min([self._limits[index], *starts])

    def answer(self, index: int, earliest: int) -> tuple[Span, bool]:
        """Return the span that the model writes of an assistant's turn, and whether it includes the end."""
        text, frame, limit = self._text, self._frame, self._limits[index]
        start = self._start(index, earliest)
        end = searched_from = max([start, *(place.end for place in self._own(index) if place.end <= limit)])
        if has_calls := "tool_calls" in self._messages[index]:
            end = max(end, self._end_of_calls(index, start))
            searched_from = max(searched_from, end - len(frame.closing))
        if frame.closing and (found := text.find(frame.closing, searched_from, limit)) >= 0:
            return (start, found + len(frame.closing)), True
        return (start, end), has_calls and bool(frame.closing)

    def _own(self, index: int) -> list[Place]:
        return [self.places[index, name] for name in FIELDS if (index, name) in self.places]

    def _start(self, index: int, earliest: int) -> int:
        """Return where the text parts from the generation prompt that the earlier messages would get."""
        own, frame = self._own(index), self._frame
        limit = min([self._limits[index], *(place.mark for place in own)])
        before = self.places.get((index - 1, "content"))
        start = None
        if before and self._messages[index - 1]["role"] in ("user", "tool"):
            first = index - 1
            while first and self._messages[first]["role"] == "tool":
                first -= 1
            asked = [] if self._messages[first]["role"] == "user" else [QUESTION]
            prompt = _if_accepted(self._render, [*self._system, *asked, *self._marked[first:index]], True)
            if tail := prompt.partition(MARK + _number(index - 1, "content"))[2]:
                start = self._along(tail, before.mark)
        earliest = max(earliest, before.end if before and before.end <= limit else 0)
        header = self._text.find(frame.header, earliest, limit) if frame.header.strip() else -1
        if header >= 0 and (start is None or start < header + len(frame.header)):
            return self._along(frame.prompt, header)
        return min((place.start for place in own), default=earliest) if start is None else start

    def _along(self, prompt: str, at: int) -> int:
        """Return how far the text follows `prompt` from `at`. A tag that only begins alike is the model's."""
        shared = prompt[: _shared(prompt, self._text[at : at + len(prompt)])]
        return at + len(shared if shared == prompt else OPEN_TAG.sub("", shared))

    def _end_of_calls(self, index: int, start: int) -> int:
        message, limit = self._messages[index], self._limits[index]
        numbered = [
            call | {"function": call["function"] | {"name": f"{MARK}{number}x{call['function']['name']}"}}
            for number, call in enumerate(message["tool_calls"])
        ]
        alone, marked = (
            self._render([*self._system, QUESTION, one], False)
            for one in (message, message | {"tool_calls": numbered})
        )
        calls = alone[_shared(alone, marked) :].removesuffix(self._frame.epilogue).rstrip()
        size = _longest(len(calls), lambda size: self._text.find(calls[:size], start, limit) >= 0)
        kept = sum(f"{MARK}{number}x" in marked for number in range(len(numbered)))
        if kept < len(numbered) or size < len(message["tool_calls"][0]["function"]["name"]):
            raise lost_calls(index, "some of the" if 0 < kept < len(numbered) else "the")
        return self._text.find(calls[:size], start, limit) + size

    def _past(self, piece: str, at: int) -> int:
        """Return the end of `piece`, which starts at `at` unless a mark changed what the template wrote."""
        if self._text.startswith(piece, at):
            return at + len(piece)
        near = self._text[at : at + 2 * len(piece) + 256]
        ending = piece[len(piece) - _longest(len(piece), lambda size: piece[len(piece) - size :] in near) :]
        return at + near.find(ending) + len(ending)


def lost_calls(index: int, which: str = "the") -> BadRow:
    return BadRow(
        f"the model's chat template leaves out {which} tool calls of message {index + 1}. "
        "Use a model whose template has them, or put such a chat_template.jinja in the model's folder"
    )


def leading_system(messages: list[Message]) -> list[Message]:
    """Return the system message, if there is one. It may change the generation prompt."""
    return [message for message in messages[:1] if message["role"] in ("system", "developer")]


def _number(index: int, name: str) -> str:
    return f"{index:08}{FIELDS.index(name)}"


def _mark_position(value: str) -> int:
    """Return a place near the end, which outlasts split-off reasoning, but before space that is trimmed."""
    end = len(value.rstrip())
    ends = [match.end() for match in PLAIN_CHARACTER.finditer(value, max(0, end - 64), end) if match[1]]
    return ends[-1] if ends else end


def _if_accepted(render: Render, messages: list[Message], prompt: bool) -> str:
    """Render the messages, or return "". A template may refuse a few that it takes in their conversation."""
    try:
        return render(messages, prompt)
    except BadRow:
        return ""


def _shared(one: str, other: str) -> int:
    """Return the length of the texts' common start."""
    return _longest(min(len(one), len(other)), lambda size: one.startswith(other[:size]))


def _longest(most: int, holds: Callable[[int], bool]) -> int:
    """Return the largest size up to `most` for which `holds`, given that it does for all smaller ones."""
    return most if holds(most) else bisect_left(range(most), True, key=lambda size: not holds(size)) - 1
