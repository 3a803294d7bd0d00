"""A data source to samples: tokenized, masked, cut to length, and counted."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

from hwqat.config.schema import EvalData
from hwqat.data.chat import PLAIN_TEMPLATE, ChatTokenizing
from hwqat.data.encoding import Encoding, opened, opening_tokens, repeated_bos
from hwqat.data.file_formats import MAX_ROW_CHARACTERS
from hwqat.data.image_places import placed
from hwqat.data.images import ImageProcessing, image_file
from hwqat.data.messages import IMAGE, REASONING, BadRow, Conversation, joined
from hwqat.data.readers import DataSource, Part
from hwqat.data.rows import Fields, recognise
from hwqat.data.samples import IGNORE, Sample
from hwqat.errors import UserError, first_few
from hwqat.plan_log import PlanLog

BLOCK_LENGTH = 256
ROW_LENGTH = 2048


class Tally:
    """What became of one source's rows."""

    def __init__(self) -> None:
        self.read = self.cut = self.dropped = 0
        self.unused: dict[str, None] = {}
        self._rows: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def count(self, where: str, remarks: list[str]) -> None:
        self.read += 1
        for remark in dict.fromkeys(remarks):
            self._rows[remark] += 1
            self._first.setdefault(remark, where)

    def write_in_plan(self, name: str, row_length: int, log: PlanLog) -> None:
        if self.unused:
            log.note(f"Unused columns of {name}: {first_few(list(self.unused), 40)}.")
        for remark, rows in self._rows.items():
            log.note(f"{remark}: {rows:,} of {self.read:,} rows, the first at {self._first[remark]}.")
        if self.cut or self.dropped:
            log.note(
                f"Of {self.read:,} rows in {name}, {self.cut:,} were cut to {row_length} tokens and "
                f"{self.dropped:,} dropped, with nothing to learn."
            )


@dataclass(eq=False)
class Tokenizing:
    config: EvalData
    tokenizer: Any
    vocabulary: int
    context: int | None
    log: PlanLog
    pairs: bool  # whether the run learns from preference pairs
    processor: Callable[[], Any] = lambda: None  # loads any that the model has

    def __post_init__(self) -> None:
        self.block_length = self.config.max_seq_len or min(BLOCK_LENGTH, self.context or BLOCK_LENGTH)
        self.row_length = self.config.max_seq_len or min(ROW_LENGTH, self.context or ROW_LENGTH)
        self.tokenizer = copy.copy(self.tokenizer)  # which may get a chat template
        self.mapped_columns: set[str] = set()
        self.system_messages: set[str | None] = set()
        """Those of the conversations so far, until two differ."""
        self._opening = opening_tokens(self.tokenizer)
        self._folders: list[Path] = []
        self._remarks: list[str] = []
        self._chat = ChatTokenizing(self.tokenizer, self.row_length, self._remarks.append)
        self.turn_ends: set[int] = self._chat.turn_ends
        """The special tokens that end the learnt assistant turns of the rows so far."""

    def samples(self, source: DataSource, default_split: str) -> Iterator[Sample]:
        """Yield a source's samples, and refuse one that has nothing to learn from."""
        tally, empty, count = Tally(), [], 0
        for part in source.parts(default_split, self.log.note):
            before = count, tally.read
            for sample in self._blocks(part) if part.records is None else self._rows(part, tally):
                count += 1
                yield sample
            if (count, tally.read) == before:
                empty.append(part.name)
        if not count and tally.read:
            raise UserError(
                f"No row of {source.name} has anything to learn: each lacks a response, is marked as not to "
                f"be learnt, or loses all of it or an image to data.max_seq_len={self.row_length}."
            )
        if not count:
            raise UserError(f"{source.name} is empty.")
        if empty:
            self.log.note(f"Passed over, as empty: {first_few(empty, 20)}.")
        tally.write_in_plan(source.name, self.row_length, self.log)

    def check_context(self, length: int) -> None:
        if self.context and length > self.context:
            raise UserError(
                f"data.max_seq_len={self.config.max_seq_len} makes rows longer than the model's context of "
                f"{self.context} tokens. Lower it."
            )

    def _blocks(self, source: Part) -> Iterator[Sample]:
        """Cut a stream of text into full blocks, or one short one if the file is shorter than that."""
        self._check_format(source.name, "text")
        opening = self._opening
        size = self.block_length - len(opening)
        pending: list[int] = []
        is_short = True
        for text in source.text():
            pending += self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            full = len(pending) - len(pending) % size
            for start in range(0, full, size):
                is_short = False
                yield self._checked(Sample.of(opened(opening, pending[start : start + size])), source.name)
            del pending[:full]
        if is_short and len(pending) > 1 and self.tokenizer.decode(pending).strip():
            yield self._checked(Sample.of(opened(opening, pending)), source.name)

    def _rows(self, part: Part, tally: Tally) -> Iterator[Sample]:
        format, own = None, Path(part.name).expanduser()
        beside = [own if own.is_dir() else own.parent, Path()]
        self._folders = [Path(self.config.image_dir).expanduser()] if self.config.image_dir else beside
        for row in part.rows():
            if format is None:
                format = recognise(row, self.config)
                self._check_format(part.name, format)
            fields = Fields(row, self.config, format)
            self.mapped_columns |= fields.mapped
            self._remarks.clear()
            if fields.is_undesirable():
                tally.count(row.where, ["A row whose label is false is an answer to avoid, and is left out"])
                continue
            try:
                samples = self._sequences(fields)
            except BadRow as error:
                raise UserError(f"{row.where}: {error}.") from error
            tally.count(row.where, self._remarks)
            tally.unused |= dict.fromkeys(fields.unused())
            for whole in [samples] if self.pairs else [[sample] for sample in samples]:
                sides = [self._checked(side.cut(self.row_length), row.where) for side in whole]
                if all(side.supervised for side in sides):
                    tally.cut += any(len(side) > self.row_length for side in whole)
                    yield Sample.join(sides)
                else:
                    tally.dropped += 1

    def _sequences(self, fields: Fields) -> list[Sample]:
        """Return the two sides of a pair, or else the row's samples."""
        if fields.format == "tokens":
            return fields.tokens(self.vocabulary)
        if fields.format == "text":
            segments = fields.segments()
            return [self._text(fields.text("text")) if segments is None else self._segments(segments)]
        if fields.format != "preference":
            return [self._conversation(fields.conversation(), fields)]
        if fields.is_bare_pair():
            return self._bare_pair([self._text(fields.text(side)) for side in ("chosen", "rejected")])
        sides = [self._conversation(fields.conversation(side), fields) for side in ("chosen", "rejected")]
        if len(sides[0].pictures) != len(sides[1].pictures):
            raise BadRow("only one of chosen and rejected has an image")
        return sides

    def _text(self, text: str) -> Sample:
        if not _within_limit(text).strip():
            return Sample.of([])
        ids = opened(self._opening, Encoding(self.tokenizer, text, self.row_length).ids)
        end = self.tokenizer.eos_token_id
        return Sample.of([*ids, end] if ids and end not in (None, ids[-1]) else ids)

    def _segments(self, segments: list[dict[str, Any]]) -> Sample:
        """Tokenize Axolotl's rows without a template, to which no token is added."""
        text, spans = joined(segments, ("label",))
        encoding = Encoding(self.tokenizer, _within_limit(text), self.row_length)
        for span, label in spans:  # a token that spans two goes with the later, which has its word
            encoding.label(encoding.touching(*span), learnt=label is not False)
        return encoding.sample()

    def _bare_pair(self, sides: list[Sample]) -> list[Sample]:
        """Mask the prompt of a pair, which is the tokens with which both sides begin."""
        ids = [side.table[0].tolist() for side in sides]
        prompt = len(commonprefix(ids))
        if prompt <= len(self._opening):
            raise BadRow("there is no column prompt, and chosen and rejected do not begin with the same text")
        self._remarks.append(
            "With no column prompt, the text with which chosen and rejected begin is the prompt"
        )
        return [Sample.of(side, [IGNORE] * prompt + side[prompt:]) for side in ids]

    def _conversation(self, conversation: Conversation, fields: Fields) -> Sample:
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = PLAIN_TEMPLATE
            self.log.note("The model has no chat template, so rows get a plain `User:` and `Assistant:` one.")
        first = conversation.turns[0]
        if bos := repeated_bos(self.tokenizer, first.message.get("content", "")):
            self._remarks.append(f"The chat template writes {bos}, so the first message's own is left out")
            conversation = replace(
                conversation, turns=[first := first.replacing(bos, ""), *conversation.turns[1:]]
            )
        if len(self.system_messages) < 2:
            self.system_messages.add(first.message["content"] if first.role == "system" else None)
        texts = (turn.message.get(name, "") for turn in conversation.turns for name in ("content", REASONING))
        _within_limit("".join(texts))
        has_parts = any(turn.images for turn in conversation.turns)
        if not ((has_parts or fields.has("images")) and self._images):
            if has_parts:
                raise BadRow("it has an image, and the model has no processor for images")
            return self._chat.encode(conversation).sample()
        turns, images = placed(conversation.turns, fields.images())
        placeholder = self._images.placeholder if images else ""
        turns = [turn.replacing(IMAGE, placeholder) for turn in turns]
        encoding = self._chat.encode(replace(conversation, turns=turns), placeholder)
        files = [image_file(image, self._folders) for image in images]
        if not files:
            return encoding.sample()
        sample = self._images.expanded(encoding.sample(), encoding.text, files)
        if sample.pictures[0].end >= self.row_length:
            self._remarks.append(
                "A row's images do not fit in data.max_seq_len. data.image_options may shrink them"
            )
        return sample

    @cached_property
    def _images(self) -> ImageProcessing | None:
        if not hasattr(processor := self.processor(), "image_processor"):
            return None
        return ImageProcessing.of(processor, self.tokenizer, self.config.image_options)

    def _checked(self, sample: Sample, where: str) -> Sample:
        self.check_context(len(sample))
        if len(sample) and (token := sample.table[0].max()) >= self.vocabulary:
            raise UserError(
                f"{where}: the tokenizer gives the id {token}, but the model has {self.vocabulary} tokens."
            )
        return sample

    def _check_format(self, name: str, format: str) -> None:
        if self.config.format not in ("auto", format):
            raise UserError(f"{name} is plain text, but data.format={self.config.format}.")
        if self.pairs and format != "preference":
            raise UserError(f"{name} holds {format} rows. This recipe needs the columns chosen and rejected.")
        if format == "preference" and not self.pairs:
            raise UserError(
                f"{name} holds preference pairs, which are for the dpo recipe. "
                "To use the chosen responses, set data.format=prompt-response data.columns.response=chosen."
            )


def _within_limit(text: str) -> str:
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
    return text
