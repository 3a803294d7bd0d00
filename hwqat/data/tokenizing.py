"""A data source to samples: tokenized, masked, cut to length, and counted."""

from collections.abc import Iterator
from typing import Any

from hwqat.config.schema import EvalData
from hwqat.data.chat import PLAIN_TEMPLATE, tokenize_chat
from hwqat.data.readers import MAX_ROW_CHARACTERS, DataSource, Row
from hwqat.data.rows import BadRow, Layout, Message
from hwqat.data.samples import IGNORE, Sample
from hwqat.errors import UserError
from hwqat.plan_log import PlanLog

BLOCK_LENGTH = 256
ROW_LENGTH = 2048


def opening_tokens(tokenizer: Any) -> list[int]:
    """The BOS token, for a model that expects one before all text."""
    bos = tokenizer.bos_token_id
    return [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []


class Tokenizing:
    def __init__(
        self,
        config: EvalData,
        tokenizer: Any,
        vocabulary: int,
        context: int | None,
        log: PlanLog,
        pairs: bool,
    ) -> None:
        """`pairs`: whether the run learns from preference pairs."""
        self.tokenizer = tokenizer
        self.block_length = config.max_seq_len or min(BLOCK_LENGTH, context or BLOCK_LENGTH)
        self.row_length = config.max_seq_len or min(ROW_LENGTH, context or ROW_LENGTH)
        self.mapped_columns: set[str] = set()
        self._config = config
        self._vocabulary = vocabulary
        self._context = context
        self._log = log
        self._pairs = pairs

    def samples(self, source: DataSource, default_split: str) -> Iterator[Sample]:
        """Raises if the source has nothing to learn from."""
        samples = self._blocks(source) if source.suffix == ".txt" else self._rows(source, default_split)
        first = next(samples, None)
        if first is None:
            raise UserError(f"{source.name} is empty.")
        yield first
        yield from samples

    def check_context(self, length: int) -> None:
        if self._context and length > self._context:
            raise UserError(
                f"data.max_seq_len={self._config.max_seq_len} makes rows longer than the model's context of "
                f"{self._context} tokens. Lower it."
            )

    def _blocks(self, source: DataSource) -> Iterator[Sample]:
        """Full blocks only, unless the file is shorter than one."""
        self._check_format(source.name, "text")
        opening = opening_tokens(self.tokenizer)
        size = self.block_length - len(opening)
        pending: list[int] = []
        is_short = True
        for text in source.text():
            pending += self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            full = len(pending) - len(pending) % size
            for start in range(0, full, size):
                is_short = False
                yield self._checked(Sample.of(opening + pending[start : start + size]), source.name)
            del pending[:full]
        if is_short and len(pending) > 1 and self.tokenizer.decode(pending).strip():
            yield self._checked(Sample.of(opening + pending), source.name)

    def _rows(self, source: DataSource, default_split: str) -> Iterator[Sample]:
        layout = None
        read = cut = dropped = 0
        for row in source.rows(default_split):
            if layout is None:
                layout = Layout(row, self._config)
                self.mapped_columns |= layout.mapped
                self._check_format(source.name, layout.format)
            try:
                whole = self._sequences(row, layout)
            except BadRow as error:
                raise UserError(f"{row.where}: {error}.") from error
            parts = [self._checked(part.cut(self.row_length), row.where) for part in whole]
            read += 1
            if all(part.supervised for part in parts):
                cut += any(len(part) > self.row_length for part in whole)
                yield Sample.join(parts)
            else:
                dropped += 1
        if read and dropped == read:
            raise UserError(
                f"No row of {source.name} has anything to learn: each lacks a response, or loses all of it "
                f"to data.max_seq_len={self.row_length}."
            )
        if cut or dropped:
            self._log.note(
                f"Of {read:,} rows in {source.name}, {cut:,} were cut to {self.row_length} tokens and "
                f"{dropped:,} dropped, with nothing to learn."
            )

    def _sequences(self, row: Row, layout: Layout) -> list[Sample]:
        if layout.format == "tokens":
            ids, labels = (
                layout.numbers(row, "input_ids") or [],
                layout.numbers(row, "labels", required=False),
            )
            if labels is not None and len(labels) != len(ids):
                raise BadRow(f"there are {len(labels)} labels for {len(ids)} input_ids")
            for token in (*ids, *(label for label in labels or () if label != IGNORE)):
                if not 0 <= token < self._vocabulary:
                    raise BadRow(
                        f"the token id {token} is outside the model's vocabulary of {self._vocabulary}"
                    )
            return [Sample.of(ids, labels)]
        if layout.format == "text":
            text = _within_limit(layout.text(row, "text"))
            ids = self.tokenizer(text, verbose=False)["input_ids"] if text.strip() else []
            end = self.tokenizer.eos_token_id
            return [Sample.of([*ids, end] if ids and end not in (None, ids[-1]) else ids)]
        if layout.format == "preference":
            return [
                self._chat(layout.conversation(row, side), last_only=True) for side in ("chosen", "rejected")
            ]
        return [self._chat(layout.conversation(row))]

    def _chat(self, messages: list[Message], last_only: bool = False) -> Sample:
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = PLAIN_TEMPLATE
            self._log.note("The model has no chat template, so it gets a plain `User:` and `Assistant:` one.")
        _within_limit("".join(message["content"] for message in messages))
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        inputs = [i for i, message in enumerate(messages) if message["role"] == "user"]
        learnt = (answers[-1:] if last_only else answers) + (inputs if self._config.train_on_input else [])
        return tokenize_chat(self.tokenizer, messages, sorted(learnt))

    def _checked(self, sample: Sample, where: str) -> Sample:
        self.check_context(len(sample))
        if len(sample) and (token := sample.table[0].max()) >= self._vocabulary:
            raise UserError(
                f"{where}: the tokenizer gives the id {token}, but the model has {self._vocabulary} tokens."
            )
        return sample

    def _check_format(self, name: str, format: str) -> None:
        if self._config.format not in ("auto", format):
            raise UserError(f"{name} is plain text, but data.format={self._config.format}.")
        if self._pairs and format != "preference":
            raise UserError(f"{name} holds {format} rows. This recipe needs the columns chosen and rejected.")
        if format == "preference" and not self._pairs:
            raise UserError(
                f"{name} holds preference pairs, which are for the dpo recipe. "
                "To use the chosen responses, set data.format=prompt-response data.columns.response=chosen."
            )


def _within_limit(text: str) -> str:
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
    return text
