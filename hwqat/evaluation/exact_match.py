"""Which held-out rows a model answers exactly, when it always writes its likeliest token."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from math import sqrt
from typing import Any

import torch

from hwqat.data.batches import Batch
from hwqat.data.samples import Corpus, Sample
from hwqat.distributed import collectives
from hwqat.evaluation.perplexity import batches
from hwqat.inference.completions import complete
from hwqat.models.prediction import LanguageModel
from hwqat.output.report import Mistake, Score
from hwqat.sources.generation_settings import stop_tokens
from hwqat.sources.source import ModelSource

LONGER, SPARE_TOKENS = 1.5, 16  # JSON that is laid out otherwise takes more tokens
SHOWN_CHARACTERS = 600  # of a prompt's end


@dataclass(frozen=True)
class Grader:
    """Grades a model's answers to `rows`, each of which is a prompt and then the learnt answer."""

    source: ModelSource
    rows: Corpus

    def right(self, model: LanguageModel) -> list[bool]:
        """Return for each row whether the model's answer is right.

        Greedy decoding follows the row's own answer until the first token that the model likes better, so one
        pass finds that place. Only an answer that could still come right from there is written to its end.
        """
        if not len(self.rows):
            return []
        with model.context.stage("answering"):
            answers = self._answers(model)
        return [
            self._has_ended(row, answer) and are_equal(self._text(row, answer), self._expected(row))
            for row, answer in zip(self.rows, answers, strict=True)
        ]

    def mistakes(self, model: LanguageModel, places: Sequence[int]) -> list[Mistake]:
        """Return those rows as text, each with the model's whole answer."""
        rows = Corpus(map(self.rows.__getitem__, places))
        answers = self._finished(model, list(rows), self._openings(model, rows))
        return [
            Mistake(prompt=self._shown_prompt(row), expected=self._expected(row), answer=self._text(row, one))
            for row, one in zip(rows, answers, strict=True)
        ]

    def _answers(self, model: LanguageModel) -> list[list[int]]:
        """Return each answer's tokens, as far as they are needed to grade it."""
        answers = self._openings(model, self.rows)
        undecided = [place for place, row in enumerate(self.rows) if self._is_open(row, answers[place])]
        rows, openings = [self.rows[place] for place in undecided], [answers[place] for place in undecided]
        for place, answer in zip(undecided, self._finished(model, rows, openings), strict=True):
            answers[place] = answer
        return answers

    @torch.no_grad()
    def _openings(self, model: LanguageModel, rows: Corpus) -> list[list[int]]:
        """Return each answer's tokens, up to and with the first that differs from the row's."""
        found = [one for batch in batches(model, rows) for one in _agreed(model, batch)]
        return collectives.gather(found)[0]  # the ranks' arithmetic may differ, and they go on together

    def _finished(
        self, model: LanguageModel, rows: Sequence[Sample], openings: Sequence[list[int]]
    ) -> list[list[int]]:
        context, starts, lengths = self.source.context_length, list[Sample](), list[int]()
        for row, opening in zip(rows, openings, strict=True):
            starts.append(Sample(Sample.of(_prompt(row) + opening).table, row.pictures))
            length = len(_prompt(row)) + int(LONGER * row.supervised) + SPARE_TOKENS
            lengths.append(0 if self._has_ended(row, opening) else min(length, context or length))
        stops = {stop for row in rows for stop in self._stops(row)}
        return [
            one + more for one, more in zip(openings, complete(model, starts, lengths, stops), strict=True)
        ]

    def _is_open(self, row: Sample, opening: list[int]) -> bool:
        if self._has_ended(row, opening):
            return False
        return may_become(self._text(row, opening), self._expected(row))

    def _stops(self, row: Sample) -> set[int]:
        return {*self._source_stops, int(row.table[0, -1])}

    @cached_property
    def _source_stops(self) -> list[int]:
        return stop_tokens(self.source.tokenizer, self.source.generation_config, self.source.config)

    def _has_ended(self, row: Sample, answer: list[int]) -> bool:
        return answer[-1] in self._stops(row)

    def _expected(self, row: Sample) -> str:
        return self._text(row, row.table[0, -row.supervised :].tolist())

    def _text(self, row: Sample, answer: list[int]) -> str:
        return self._decode(answer[:-1] if self._has_ended(row, answer) else answer)

    def _shown_prompt(self, row: Sample) -> str:
        text = self._decode(_prompt(row), skip_special_tokens=bool(row.pictures))
        return text if len(text) <= SHOWN_CHARACTERS else f"… {text[-SHOWN_CHARACTERS:]}"

    def _decode(self, ids: list[int], **options: bool) -> str:
        return str(self.source.tokenizer.decode(ids, clean_up_tokenization_spaces=False, **options)).strip()


def with_exact_match(score: Score, right: Sequence[bool]) -> Score:
    """Return the score with the share of right answers and its standard error, if there are answers."""
    if not right:
        return score
    share = sum(right) / len(right)
    return score.model_copy(update={"exact_match": share, "exact_match_error": standard_error(right)})


def standard_error(right: Sequence[bool]) -> float:
    """Return that of the share of right answers."""
    share = sum(right) / len(right)
    return sqrt(share * (1 - share) / len(right))


def are_equal(answer: str, expected: str) -> bool:
    """Return whether two texts are the same, or are JSON objects or arrays with the same value."""
    value = _json_value(expected)
    return answer == expected or (value is not None and _json_value(answer) == value)


def may_become(opening: str, expected: str) -> bool:
    """Return whether an answer that begins so could still equal `expected`."""
    whole_letters = opening.rstrip("\ufffd")  # a token may hold a part of a letter
    return expected.startswith(whole_letters) or (
        opening[0] == expected[:1] and _json_value(expected) is not None
    )


def _json_value(text: str) -> Any:
    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)  # a bare 1 would equal true

    try:
        value = json.loads(text, parse_int=number, parse_float=number)
    except (ValueError, ArithmeticError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _prompt(row: Sample) -> list[int]:
    return list(row.table[0, : -row.supervised].tolist())


def _agreed(model: LanguageModel, batch: Batch) -> Iterator[list[int]]:
    prediction = model.predict(batch)
    likeliest = torch.cat([prediction.logits(chunk).argmax(-1) for chunk in prediction.chunks()]).cpu()
    for row, own in zip(batch.rows, likeliest.split([row.supervised for row in batch.rows]), strict=True):
        agreeing = (own.numpy() == row.table[0, -row.supervised :]).cumprod().sum()
        yield own[: agreeing + 1].tolist()
