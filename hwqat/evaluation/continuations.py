"""A few greedy continuations of held-out rows, to show a model before and after."""

from typing import Any

import numpy as np
import torch

from hwqat.data.samples import IGNORE, Corpus
from hwqat.kernels.device import Plan
from hwqat.models.generation import Writer

OPENING_TOKENS = 16
NEW_TOKENS = 32


def prompts(held_out: Corpus, count: int) -> list[list[int]]:
    """What comes before a row's answer, or the opening of a row that is all text."""
    found = []
    for index in range(min(count, len(held_out))):
        ids, labels, _ = held_out[index].parts()[0].table
        first_learnt = int(np.argmax(labels != IGNORE))
        found.append(ids[: first_learnt if first_learnt > 1 else min(OPENING_TOKENS, len(ids) - 1)].tolist())
    return found


def continuations(
    model: Any, tokenizer: Any, given: list[list[int]], context: int | None, plan: Plan
) -> list[str]:
    texts, write = [], Writer(model, plan)
    for prompt in given:
        most = min(NEW_TOKENS, context - len(prompt)) if context else NEW_TOKENS
        ids = torch.tensor([prompt], device=plan.device)
        written = write(ids, most, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        texts.append(tokenizer.decode(written[0, len(prompt) :].tolist(), skip_special_tokens=True))
    return texts
