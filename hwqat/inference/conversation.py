"""A conversation with a model, whose answers are printed as they are written."""

import os
from typing import Any

from torch import Tensor

from hwqat.errors import UserError
from hwqat.inference.generation import TextGenerator
from hwqat.models.prediction import LanguageModel
from hwqat.sources.generation_settings import stop_tokens
from hwqat.sources.source import ModelSource
from hwqat.terminal import say


class Printer:
    """A streamer for `generate` that prints each character once it is whole."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.text = ""
        self._tokens: list[int] | None = None

    def put(self, tokens: Tensor) -> None:
        """Print the new tokens. The first call brings the prompt, which is not printed."""
        self._tokens = [] if self._tokens is None else self._tokens + tokens.flatten().tolist()
        self._show(self._decoded().rstrip("\N{REPLACEMENT CHARACTER}"))

    def end(self) -> None:
        self._show(self._decoded())

    def _decoded(self) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(self._tokens or [], **options))

    def _show(self, text: str) -> None:
        # A run of byte tokens is unreadable as a whole while its last character is incomplete.
        if not self.text.startswith(text):
            shown, self.text = len(os.path.commonprefix([self.text, text])), text
            print(text[shown:], end="", flush=True)


class Conversation:
    def __init__(self, source: ModelSource, system: str | None, max_new_tokens: int) -> None:
        """Start a conversation, and refuse what can be refused before any weight is read."""
        self._tokenizer, self._context, self._most = source.tokenizer, source.context_length, max_new_tokens
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        if self._tokenizer.chat_template:
            if self._room(self._prompt([], "Hello")) < 1:
                raise UserError(f"The chat's opening fills the model's context of {self._context} tokens.")
        elif self._system:
            raise UserError(f"{source.name} has no chat template, so it cannot take --system.")
        else:
            say("Note: The model has no chat template, so it continues each line by itself, as plain text.")

    def reply(self, model: LanguageModel, write: TextGenerator, line: str, **sampling: Any) -> None:
        """Print the answer. After Ctrl-C, the conversation keeps as much of it as was written."""
        if not (prompt := self._fitting(line)):
            return
        printer, most = Printer(self._tokenizer), min(self._most, self._room(prompt))
        try:
            written, note = write.answer(prompt, most, printer, **sampling), ""
            stops = stop_tokens(self._tokenizer, model.module.generation_config, model.module.config)
            if len(written) == most and written[-1] not in stops:
                limit = "--max-new-tokens" if most == self._most else "the end of the model's context"
                note = f"The answer stops at {limit}."
        except KeyboardInterrupt:
            note = "The answer is stopped. Ctrl-D ends the chat."
        print(flush=True)
        if note:
            say(f"Note: {note}")
        if self._tokenizer.chat_template:
            self._turns += [{"role": "user", "content": line}, {"role": "assistant", "content": printer.text}]

    def _fitting(self, line: str) -> list[int]:
        """Return the prompt, less the oldest turns that leave no room to answer. Empty if the line does."""
        if self._room(alone := self._prompt([], line)) < 1:
            say(f"Note: That line is left out: {len(alone)} tokens overfill the context of {self._context}.")
            return []
        wanted, before = min(self._most, (self._context or 0) // 4), len(self._turns)
        while self._room(prompt := self._prompt(self._turns, line)) < max(wanted, 1) and self._turns:
            del self._turns[:2]
        if len(self._turns) < before:
            say(
                f"Note: The context of {self._context} tokens is full, so the model forgets the oldest turns."
            )
        return prompt

    def _prompt(self, turns: list[dict[str, str]], line: str) -> list[int]:
        if not self._tokenizer.chat_template:
            return TextGenerator.text_prompt(self._tokenizer, line)
        messages = [*self._system, *turns, {"role": "user", "content": line}]
        return TextGenerator.chat_prompt(self._tokenizer, messages)

    def _room(self, prompt: list[int]) -> int:
        return self._context - len(prompt) if self._context else self._most
