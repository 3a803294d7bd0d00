"""Where a row's images stand in its conversation, as TRL, LLaMA-Factory, LLaVA and OpenAI write that."""

from collections.abc import Sequence
from typing import Any

from hwqat.data.messages import IMAGE, BadRow, Turn

TAG = "<image>"
OWN_SOURCES = "image", "image_url", "url", "path", "bytes"


def placed(turns: list[Turn], column: Sequence[Any]) -> tuple[list[Turn], list[Any]]:
    """Return the turns with an `IMAGE` for each image, and the images in order. `column` has the row's own.

    They go to the image parts that name none, or else to the tags, or else before the user's first words.
    """
    parts = [part for turn in turns for part in turn.images]
    if column and not parts:
        turns = [turn.replacing(TAG, IMAGE) for turn in turns]
        if not _count(turns):
            first = next((place for place, turn in enumerate(turns) if turn.role == "user"), 0)
            turns[first] = turns[first].wrapped(IMAGE * len(column) + "{content}")
        parts = [{}] * _count(turns)
    bare = [part for part in parts if not any(map(part.get, OWN_SOURCES))]
    numbers = [place if part.get("index") is None else part["index"] for place, part in enumerate(bare)]
    if {*map(str, numbers)} != {*map(str, range(len(column)))} or _count(turns) != len(parts):
        raise BadRow(f"its turns have {len(bare)} places for images, and its images column has {len(column)}")
    taken = (column[int(number)] for number in numbers)
    return turns, [part if any(map(part.get, OWN_SOURCES)) else next(taken) for part in parts]


def _count(turns: list[Turn]) -> int:
    return sum(turn.message.get("content", "").count(IMAGE) for turn in turns)
