"""Text to tokens, with labels given by character. Of a long text, only the start is tokenized."""

from bisect import bisect_left, bisect_right
from typing import Any

from hwqat.data.messages import BadRow, Span
from hwqat.data.samples import IGNORE, Sample

CHARACTERS_A_TOKEN = 8  # a first guess


def opening_tokens(tokenizer: Any) -> list[int]:
    """Return the tokens that the model expects before all text, such as BOS."""
    framed, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
    return list(framed[: framed.index(bare[0])]) if bare else []


def opened(opening: list[int], ids: list[int]) -> list[int]:
    """Return the tokens with the `opening` before them once. Text from a chat template has it already."""
    return ids if ids[: len(opening)] == opening else opening + ids


def repeated_bos(tokenizer: Any, message: str) -> str:
    """Return the BOS token, if a chat's first message begins with it and the template writes it too."""
    bos: str = tokenizer.bos_token or ""
    return bos if message.startswith(bos) and "bos_token" in str(tokenizer.chat_template) else ""


class Encoding:
    def __init__(self, tokenizer: Any, text: str, most: int) -> None:
        """Tokenize the whole text, or else its first `most` tokens and more.

        A cut changes the tokens near it, so the prefix is doubled until those first ones stay the same.
        """
        size, earlier = CHARACTERS_A_TOKEN * max(most, 256), None
        while True:
            try:
                text[:size].encode()
            except UnicodeEncodeError:
                raise BadRow("it holds half of a surrogate pair, which is not text") from None
            options = {"add_special_tokens": False, "return_offsets_mapping": True}
            encoded = tokenizer(text[:size], **options, verbose=False)
            self.ids: list[int] = encoded["input_ids"]
            if size >= len(text) or (len(self.ids) > most and self.ids[: most + 1] == earlier):
                break
            size, earlier = 2 * size, self.ids[: most + 1]
        self.text = text[:size]
        self.is_whole = size >= len(text)
        self.labels = [IGNORE] * len(self.ids)
        self.offsets: list[Span] = encoded.get("offset_mapping", [])

    def touching(self, start: int, end: int) -> slice:
        """Return the tokens that hold any of these characters."""
        if self.ids and not self.offsets:
            raise BadRow(
                "the tokenizer does not say where its tokens are in the text, so it takes only plain text"
            )
        first = bisect_right(self.offsets, start, key=lambda offset: offset[1])
        stop = bisect_left(self.offsets, end, key=lambda offset: offset[0]) if start < end else first
        return slice(first, stop)

    def label(self, tokens: slice, learnt: bool = True) -> None:
        self.labels[tokens] = [token if learnt else IGNORE for token in self.ids[tokens]]

    def end_with(self, token: int, at: int) -> None:
        """Put a learnt `token` in place of all from index `at` on."""
        self.ids[at:], self.labels[at:], self.offsets[at:] = [token], [token], []

    def sample(self) -> Sample:
        return Sample.of(self.ids, self.labels)
