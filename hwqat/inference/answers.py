"""A chat model's answers to many questions at once, sampled as a runtime would."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hwqat.inference.generation import TextGenerator
from hwqat.inference.sampling import OPEN, Sampler
from hwqat.models.prediction import LanguageModel
from hwqat.sources.generation_settings import stop_tokens
from hwqat.sources.source import ModelSource

TEMPERATURE, TOP_K = 0.8, 40  # llama.cpp's and Ollama's defaults
LENGTH, REASONED_LENGTH = 256, 2048


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    """Up to the first stop token, and with it."""
    has_stopped: bool


def answer_length(source: ModelSource) -> int:
    """Return the tokens to allow for a question and its answer, with any reasoning."""
    reasons = re.search("think|reasoning", str(source.tokenizer.chat_template))
    length = REASONED_LENGTH if reasons else LENGTH
    return min(length, source.context_length or length)


def sample_answers(
    model: LanguageModel,
    source: ModelSource,
    questions: Sequence[str],
    length: int,
    seed: int,
    fill: bool = False,
) -> list[Answer]:
    """Return an answer to each question. With its prompt, it has at most `length` tokens.

    With `fill` it has just so many, since the model writes on after its stop token.
    """
    tokenizer, answers = source.tokenizer, []
    prompts = [TextGenerator.chat_prompt(tokenizer, [{"role": "user", "content": one}]) for one in questions]
    stops = [] if fill else stop_tokens(tokenizer, model.module.generation_config, model.module.config)
    given = torch.tensor([[*prompt, *[OPEN] * length][:length] for prompt in prompts])
    draws = torch.rand(given.shape, generator=torch.Generator().manual_seed(seed))
    rows = list(Sampler(model, "Answering", TEMPERATURE, TOP_K, stops)(given, draws))
    for prompt, row in zip(prompts, rows, strict=True):
        end = next((place + 1 for place in range(len(prompt), len(row)) if row[place] in stops), None)
        answers.append(Answer(row[: len(prompt)], row[len(prompt) : end], end is not None))
    return answers
