"""A run's training and held-out data. Files are read while planning; `self` is written once weights are."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from typing import Any

from hwqat.config.schema import SELF, EvalData, TrainData
from hwqat.data.messages import BadRow
from hwqat.data.questions import questions_in
from hwqat.data.readers import DataSource
from hwqat.data.samples import IGNORE, Corpus, Sample, pack
from hwqat.data.templates import PLACEHOLDER, render
from hwqat.data.tokenizing import BLOCK_LENGTH, Tokenizing
from hwqat.errors import UserError
from hwqat.plan_log import PlanLog

AUTO = "auto"
SELF_ROWS = 128
SELF_EVAL_TOKENS = 4096
VALIDATION_TOKENS = 2048
SELF_DESCRIPTION = (
    "text that the float model wrote, which flatters the result; set data.eval to check on yours"
)


def source_names(sources: str | list[str] | None) -> list[str]:
    return [sources] if isinstance(sources, str) else sources or []


@dataclass(frozen=True)
class Splits:
    """The rows of a run. Those that the float model has yet to write are only counted."""

    train: Corpus = field(default_factory=Corpus)
    held_out: Corpus = field(default_factory=Corpus)
    """The rows that the report is measured on."""
    validation: Corpus = field(default_factory=Corpus)
    """The rows by which a run chooses its best model. They are neither trained on nor reported."""
    questions: Corpus = field(default_factory=Corpus)
    """The held-out rows that have an answer. Each ends with that, and learns nothing else."""
    unscored: Corpus = field(default_factory=Corpus)
    """Some rows of `data.eval` that the report leaves out."""
    own_calibration: Corpus = field(default_factory=Corpus)
    """The rows that calibration reads, if those are not the training rows."""
    description: str = ""
    """Where the held-out rows come from."""
    self_rows: int = 0
    self_eval_rows: int = 0
    self_calibration_rows: int = 0
    self_length: int = 0
    self_validation_rows: int = 0
    self_validation_length: int = 0
    answer_rows: int = 0
    """Rows for training that are written only once the model is calibrated."""
    answer_length: int = 0
    chat_opening: list[int] = field(default_factory=list)
    """What comes before the user's first words, for the model to go on from."""
    turn_ends: frozenset[int] = frozenset()
    """The tokens that end the learnt turns."""
    chat_template: Any = None
    """The one that the conversations were written in."""
    system_message: str | None = None
    """The one that all conversations for training have, if there is one."""
    checksums: dict[str, int] = field(default_factory=dict)
    """Of the files' rows as they were read, by the key that names them."""
    packed: bool = False
    image_options: Sequence[str] = ()

    @property
    def calibration(self) -> Corpus:
        return self.own_calibration if len(self.own_calibration) else self.train

    @property
    def to_write(self) -> list[tuple[int, int]]:
        """The number and length of the rows in each part of the `self` text, in the order of `with_self`."""
        return [
            (self.self_eval_rows + self.self_rows, self.self_length),
            (self.self_validation_rows, self.self_validation_length),
            (self.self_calibration_rows, self.self_length),
        ]

    @property
    def train_rows(self) -> int:
        return len(self.train) + self.self_rows + self.answer_rows

    @property
    def train_tokens(self) -> int:
        return self.train.tokens + self.self_rows * self.self_length + self.answer_rows * self.answer_length

    @property
    def longest(self) -> int:
        """Tokens in the longest training row. A preference pair is one row."""
        return max(self._longest_to_write, max(map(len, self.train), default=0))

    @property
    def longest_sample(self) -> int:
        """Tokens in the longest training sample, before packing."""
        lasts = (int(row.table[2].max()) + 1 for row in self.train)
        return max(self._longest_to_write, max(lasts, default=0))

    @property
    def _longest_to_write(self) -> int:
        return max(self.self_length if self.self_rows else 0, self.answer_length)

    def with_self(self, written: Iterable[Sample]) -> "Splits":
        """Return the splits with the rows that the model wrote."""
        samples = iter(written)
        held_out = Corpus(chain(self.held_out, islice(samples, self.self_eval_rows)))
        train = Corpus(chain(self.train, islice(samples, self.self_rows))) if self.self_rows else self.train
        validation = Corpus(chain(self.validation, islice(samples, self.self_validation_rows)))
        whole = replace(self, train=train, held_out=held_out, validation=validation)
        whole = replace(whole, self_rows=0, self_eval_rows=0, self_validation_rows=0, self_calibration_rows=0)
        return replace(whole, own_calibration=Corpus(chain(self.own_calibration, samples)))


def read_splits(config: EvalData, tokenizing: Tokenizing, log: PlanLog) -> Splits:
    training = config if isinstance(config, TrainData) else TrainData()
    train_names, eval_names = source_names(training.train), source_names(config.eval)
    if self_if_scarce := config.eval == AUTO and isinstance(config, TrainData):
        eval_names = []
    if not eval_names and train_names == [SELF]:
        eval_names = [SELF]
    train_sources = [DataSource.parse(name) for name in train_names if name != SELF]
    eval_sources = [DataSource.parse(name) for name in eval_names if name != SELF]
    train = Corpus(sample for one in train_sources for sample in tokenizing.samples(one, "train"))
    turn_ends, systems = frozenset(tokenizing.turn_ends), list(tokenizing.system_messages)
    held_out = Corpus(sample for one in eval_sources for sample in tokenizing.samples(one, "test"))
    for part, name in config.columns:
        if name and part not in tokenizing.mapped_columns:
            raise UserError(f"data.columns.{part}={name}: the data has no such column.")

    if training.packed and train.rows_with_images:
        raise UserError("Rows with images cannot be packed. Set data.packed=false.")
    if len(train) and len(held_out) and train[0].content == held_out[0].content:
        log.note("data.eval begins with the same row as data.train, so it may be text that the run learns.")
    limit, unscored, all_of_eval = config.max_eval_tokens, Corpus(), held_out
    if not eval_names and len(train) < 2 and self_if_scarce:
        eval_names = [SELF]
    if len(held_out) and limit is not None:
        scored = held_out.spread(limit, len(held_out))
        unscored = _unscored_rows(held_out, set(scored), min(limit, VALIDATION_TOKENS))
        held_out = Corpus(map(held_out.__getitem__, scored))
    elif not eval_names:
        if len(train) < 2:
            remedy = "Add data, or set data.eval."
            raise UserError(f"{train_names[0]} gives one row, so none can be held out. {remedy}")
        taken = set(train.spread(limit, len(train) // 10))
        held_out = Corpus(train[i] for i in sorted(taken))
        train = Corpus(sample for i, sample in enumerate(train) if i not in taken)
    ends = {*tokenizing.turn_ends, *tokenizing.tokenizer.all_special_ids}
    questions = questions_in(() if tokenizing.pairs else all_of_eval or held_out, ends, limit)
    described = ", ".join(SELF_DESCRIPTION if name == SELF else name for name in eval_names)

    length, chat_opening = tokenizing.block_length, []
    if SELF in train_names + eval_names:
        tokenizing.check_context(length)
        chat_opening = _chat_opening(tokenizing.tokenizer)
    else:  # it may yet write some, to fill up scarce data
        length = min(length, BLOCK_LENGTH, tokenizing.context or length)
        with suppress(UserError):
            chat_opening = _chat_opening(tokenizing.tokenizer)
    if len(train) or len(held_out):
        log.decide("sample", _marked((train or held_out)[0], tokenizing.tokenizer))
    rows = Corpus(pack(train, tokenizing.row_length)) if training.packed else train
    splits = Splits(
        train=rows,
        checksums={"data.train": rows.checksum, "data.eval": held_out.checksum},
        held_out=held_out,
        questions=questions,
        description=described or f"rows held out of {', '.join(one.name for one in train_sources)}",
        self_rows=(training.self_rows or SELF_ROWS) if SELF in train_names else 0,
        self_eval_rows=max(1, (limit or SELF_EVAL_TOKENS) // length) if SELF in eval_names else 0,
        self_length=length,
        chat_opening=chat_opening,
        turn_ends=turn_ends,
        chat_template=tokenizing.tokenizer.chat_template if systems else None,
        system_message=systems[0] if len(systems) == 1 else None,
        unscored=unscored,
        packed=training.packed,
        image_options=config.image_options,
    )
    if train_names:
        images = f" ({train.rows_with_images:,} with images)" if train.rows_with_images else ""
        size = f"{splits.train_rows:,} rows{images}, {splits.train_tokens:,} tokens"
        log.decide("data", f"{', '.join(train_names)}: {size}")
    log.decide("held out", f"{len(held_out) + splits.self_eval_rows:,} rows: {splits.description}")
    if len(questions):
        log.decide("exact match", f"on {len(questions):,} held-out rows that have an answer")
    return splits


def _unscored_rows(corpus: Corpus, scored: set[int], tokens: int) -> Corpus:
    """Return about so many tokens, in rows that are not scored."""
    rest = [index for index in range(len(corpus)) if index not in scored]
    count = min(len(rest), max(1, tokens * len(corpus) // corpus.tokens))
    return Corpus(corpus[rest[number * len(rest) // count]] for number in range(count))


def _chat_opening(tokenizer: Any) -> list[int]:
    if not tokenizer.chat_template:
        return []
    try:
        text = render(tokenizer, [{"role": "user", "content": PLACEHOLDER}])
    except BadRow as error:
        raise UserError(
            f"The model cannot write its own text (self), because {error}. "
            "Mend the template, or give files as data.train and data.eval."
        ) from error
    return list(tokenizer(text.partition(PLACEHOLDER)[0], add_special_tokens=False)["input_ids"])


def _marked(sample: Sample, tokenizer: Any, most: int = 240) -> str:
    """Return the sample's text, with its supervised tokens between ⟦ and ⟧, and long stretches shortened."""
    ids, labels, _ = sample.table.tolist()
    pieces = []
    for learnt, run in groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORE):
        text = repr(tokenizer.decode([token for token, _ in run]))[1:-1]  # control characters stay text
        text = text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"
        pieces.append(f"⟦{text}⟧" if learnt else text)
    return "".join(pieces[:8]) + (" …" if pieces[8:] else "")
