"""The stages in which a chat model below 4 bits answers questions: to train on, and to see if it can stop."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, cycle, islice, takewhile
from pathlib import Path
from typing import Any

from hwqat.data.samples import Corpus, Sample
from hwqat.data.splits import Splits
from hwqat.evaluation.endings import count_endings
from hwqat.inference.answers import answer_length, sample_answers
from hwqat.models.prediction import LanguageModel
from hwqat.output.report import AnswerEndings, Endings, Stage
from hwqat.pipeline.measuring import Candidate, kept_rows, reopened
from hwqat.pipeline.run import Lazy, Run, RunPlan
from hwqat.sources.source import ModelSource

ANSWERS = 32  # for the report
LEAST_ROOM = 64  # tokens, for a question and its answer
LONGEST_QUESTION = 96


def with_answers(run: Run, data: Splits, candidates: Mapping[Stage, Candidate]) -> Splits:
    """Return the data with the rows in which the calibrated model answers the float one's questions.

    A quantized model drifts into text that the float one would never write, and only there can it learn what
    the float one would do next, such as to stop. Rows that go on into further turns teach that best.
    """
    if not data.answer_rows:
        return data
    source, entry, seed = run.setup.source, candidates["calibrated"].entry, run.plan.config.seed
    questions = list(islice(cycle(_questions(data, source.tokenizer)), data.answer_rows))

    def write() -> list[Sample]:
        model = reopened(run, entry.folder)
        found = sample_answers(model, source, questions, data.answer_length, seed, fill=True)
        return [Sample.of(one.prompt + one.tokens) for one in found]

    cache = run.cache.given(entry.folder.name, questions, data.answer_length, seed)
    answers = kept_rows(run, cache, "answers", write)
    return replace(data, train=Corpus(chain(data.train, answers)), answer_rows=0)


def _questions(data: Splits, tokenizer: Any) -> list[str]:
    """Return the user's first words in each `self` row that opens as a chat."""
    opening, special = data.chat_opening, tokenizer.added_tokens_decoder
    rows = (row.table[0].tolist() for row in chain(data.train, data.own_calibration))
    turns = (row[len(opening) :][:LONGEST_QUESTION] for row in rows if row[: len(opening)] == opening)
    return [
        tokenizer.decode(list(takewhile(lambda token: token not in special, turn))) for turn in turns
    ] or [""]


def has_room(data: Splits, source: ModelSource) -> bool:
    """Return whether it is a chat model whose context can hold a question and its answer."""
    is_chat = source.tokenizer.chat_template and data.chat_opening
    return bool(is_chat and answer_length(source) >= len(data.chat_opening) + LEAST_ROOM)


def counts_endings(plan: RunPlan) -> bool:
    quant = plan.setup.quant
    is_wanted = quant and quant.assignment.is_below_4_bits and plan.config.report_samples
    return bool(is_wanted and has_room(plan.data, plan.setup.source))


def float_endings(run: Run, float_model: Lazy[LanguageModel]) -> Endings | None:
    if not counts_endings(run.plan):
        return None
    seed = run.plan.config.seed

    def write(_: Path) -> dict[str, Any]:
        with run.context.stage("answering"):
            return {"endings": count_endings(float_model(), run.setup.source, ANSWERS, seed).model_dump()}

    return Endings(**run.cache.given(ANSWERS, seed).once("endings", write, lasting=True).record["endings"])


def compare_endings(
    run: Run, before: Endings | None, model: Lazy[LanguageModel], source: ModelSource
) -> AnswerEndings | None:
    """Return how the answers end, for the float model and for this one."""
    if before is None:
        return None
    with run.context.stage("answering"):
        after = count_endings(model(), source, before.answers, run.plan.config.seed)
    return AnswerEndings(tokens=answer_length(source), float=before, result=after)
