"""A run's training and held-out data. Files are read while planning; `self` is written once weights are."""

from itertools import groupby
from typing import Any

from hwqat.backend.plan import Plan
from hwqat.config.schema import SELF, EvalData, TrainData
from hwqat.data.readers import DataSource
from hwqat.data.samples import IGNORE, Corpus, Sample, pack
from hwqat.data.self_text import write_samples
from hwqat.data.tokenizing import Tokenizing
from hwqat.errors import UserError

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

        self._self_rows = (training.self_rows or SELF_ROWS) if SELF in train_names else 0
        length = tokenizing.block_length
        self._self_eval_rows = max(1, (limit or SELF_EVAL_TOKENS) // length) if SELF in eval_names else 0
        if self._self_rows or self._self_eval_rows:
            tokenizing.check_context(length)
        if len(self.train) or len(self.held_out):
            plan.decisions["sample"] = _marked((self.train or self.held_out)[0], tokenizing.tokenizer)
        if training.packed:
            self.train = Corpus(pack(self.train, tokenizing.row_length))
        if train_names:
            tokens = self.train.tokens + self._self_rows * length
            plan.decisions["data"] = f"{', '.join(train_names)}: {self.train_rows:,} rows, {tokens:,} tokens"
        plan.decisions["held out"] = f"{len(self.held_out) + self._self_eval_rows:,} rows: {self.description}"

    @property
    def train_rows(self) -> int:
        """Counting those that are still to be written."""
        return len(self.train) + self._self_rows

    def write_self(self, float_model: Any, seed: int) -> None:
        """Have the model write whatever `self` data the run needs."""
        count, tokenizing = self._self_eval_rows + self._self_rows, self._tokenizing
        if count:
            written = write_samples(
                float_model, tokenizing.tokenizer, count, tokenizing.block_length, seed, self._plan
            )
            for index, sample in enumerate(written):
                (self.held_out if index < self._self_eval_rows else self.train).extend([sample])
            self._self_rows = self._self_eval_rows = 0


def _marked(sample: Sample, tokenizer: Any, most: int = 240) -> str:
    """The sample's text, with its supervised tokens between ⟦ and ⟧, and long stretches shortened."""
    ids, labels, _ = sample.table.tolist()
    pieces = []
    for learnt, run in groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORE):
        text = repr(tokenizer.decode([token for token, _ in run]))[1:-1]  # control characters stay text
        text = text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"
        pieces.append(f"⟦{text}⟧" if learnt else text)
    return "".join(pieces[:8]) + (" …" if pieces[8:] else "")
