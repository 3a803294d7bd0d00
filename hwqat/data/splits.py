"""A run's training and held-out data. Files are read while planning; `self` is written once weights are."""

import zlib
from collections.abc import Iterable
from functools import cached_property, reduce
from itertools import groupby, islice
from typing import Any

from hwqat.config.schema import SELF, EvalData, TrainData
from hwqat.data.readers import DataSource
from hwqat.data.samples import IGNORE, Corpus, Sample, pack
from hwqat.data.tokenizing import Tokenizing
from hwqat.errors import UserError
from hwqat.kernels.device import Plan
from hwqat.pipeline.self_text import write_samples

SELF_ROWS = 128
SELF_EVAL_TOKENS = 4096
SELF_DESCRIPTION = (
    "text that the float model wrote, which flatters the result; set data.eval to check on yours"
)


def source_names(sources: str | list[str] | None) -> list[str]:
    return [sources] if isinstance(sources, str) else sources or []


class Splits:
    def __init__(self, config: EvalData, tokenizing: Tokenizing, plan: Plan) -> None:
        training = config if isinstance(config, TrainData) else TrainData()
        train_names, eval_names = source_names(training.train), source_names(config.eval)
        if not eval_names and train_names == [SELF]:
            eval_names = [SELF]
        self._tokenizing = tokenizing
        self._plan = plan
        train_sources, eval_sources = (
            [DataSource.parse(name) for name in names if name != SELF] for names in (train_names, eval_names)
        )
        self.train = Corpus(sample for one in train_sources for sample in tokenizing.samples(one, "train"))
        pool = Corpus(sample for one in eval_sources for sample in tokenizing.samples(one, "test"))
        for part, name in config.columns:
            if name and part not in tokenizing.mapped_columns:
                raise UserError(f"data.columns.{part}={name}: the data has no such column.")

        limit = config.max_eval_tokens
        if len(pool):
            self.held_out = pool if limit is None else Corpus(pool[i] for i in pool.spread(limit, len(pool)))
        elif eval_names:
            self.held_out = pool
        elif len(self.train) < 2:
            raise UserError(
                f"{train_names[0]} gives one row, so none can be held out. Add data, or set data.eval."
            )
        else:
            taken = set(self.train.spread(limit, len(self.train) // 10))
            self.held_out = Corpus(self.train[i] for i in sorted(taken))
            self.train = Corpus(sample for i, sample in enumerate(self.train) if i not in taken)
        described = [SELF_DESCRIPTION if name == SELF else name for name in eval_names]
        self.description = (
            ", ".join(described) or f"rows held out of {', '.join(s.name for s in train_sources)}"
        )

        self.self_rows = (training.self_rows or SELF_ROWS) if SELF in train_names else 0
        length = tokenizing.block_length
        self._self_eval_rows = max(1, (limit or SELF_EVAL_TOKENS) // length) if SELF in eval_names else 0
        if self.self_rows or self._self_eval_rows:
            tokenizing.check_context(length)
        if len(self.train) or len(self.held_out):
            plan.decisions["sample"] = _marked((self.train or self.held_out)[0], tokenizing.tokenizer)
        if training.packed:
            self.train = Corpus(pack(self.train, tokenizing.row_length))
        if train_names:
            tokens = self.train.tokens + self.self_rows * length
            plan.decisions["data"] = f"{', '.join(train_names)}: {self.train_rows:,} rows, {tokens:,} tokens"
        plan.decisions["held out"] = f"{len(self.held_out) + self._self_eval_rows:,} rows: {self.description}"

    @property
    def train_rows(self) -> int:
        """Counting those that are still to be written."""
        return len(self.train) + self.self_rows

    @cached_property
    def longest(self) -> int:
        """Tokens in the longest training row. A preference pair is one row."""
        written = self._tokenizing.block_length if self.self_rows else 0
        return max(written, max(map(len, self.train), default=0))

    def fingerprints(self) -> dict[str, int]:
        """Of the tokens that were read from files, by the key that names them. Ask before `add_self`."""
        return {"data.train": _checksum(self.train), "data.eval": _checksum(self.held_out)}

    def write_self(self, float_model: Any, seed: int) -> Corpus:
        """Have the model write whatever `self` data the run needs, and add it."""
        count, tokenizing = self._self_eval_rows + self.self_rows, self._tokenizing
        written = Corpus()
        if count:
            written.extend(
                write_samples(
                    float_model, tokenizing.tokenizer, count, tokenizing.block_length, seed, self._plan
                )
            )
        self.add_self(written)
        return written

    def add_self(self, written: Iterable[Sample]) -> None:
        """What `write_self` returned, in this run or in the one that it resumes."""
        samples = iter(written)
        self.held_out.extend(islice(samples, self._self_eval_rows))
        self.train.extend(samples)
        self.self_rows = self._self_eval_rows = 0


def _checksum(corpus: Corpus) -> int:
    return reduce(lambda crc, sample: zlib.crc32(sample.table.tobytes(), crc), corpus, 0)


def _marked(sample: Sample, tokenizer: Any, most: int = 240) -> str:
    """The sample's text, with its supervised tokens between ⟦ and ⟧, and long stretches shortened."""
    ids, labels, _ = sample.table.tolist()
    pieces = []
    for learnt, run in groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORE):
        text = repr(tokenizer.decode([token for token, _ in run]))[1:-1]  # control characters stay text
        text = text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"
        pieces.append(f"⟦{text}⟧" if learnt else text)
    return "".join(pieces[:8]) + (" …" if pieces[8:] else "")
