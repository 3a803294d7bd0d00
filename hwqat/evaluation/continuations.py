"""A few greedy continuations of held-out rows, to show a model before and after."""

import numpy as np
import torch

from hwqat.data.batches import image_inputs
from hwqat.data.samples import IGNORE, Corpus
from hwqat.inference.generation import TextGenerator
from hwqat.models.prediction import LanguageModel
from hwqat.sources.source import ModelSource

OPENING_TOKENS = 16
NEW_TOKENS = 32


def continuations(model: LanguageModel, source: ModelSource, rows: Corpus, n: int) -> list[tuple[str, str]]:
    """Return `n` prompts with what follows. A prompt is what precedes a row's answer, or its opening."""
    found, write, tokenizer = [], TextGenerator(model), source.tokenizer
    for index in range(min(n, len(rows))):
        ids, labels, _ = (row := rows[index].parts()[0]).table
        first_learnt = int(np.argmax(labels != IGNORE))
        prompt = ids[: first_learnt if first_learnt > 1 else min(OPENING_TOKENS, len(ids) - 1)].tolist()
        if not len(row.cut(len(prompt))):  # an image comes later
            continue
        room = min(NEW_TOKENS, source.context_length - len(prompt)) if source.context_length else NEW_TOKENS
        given = torch.tensor([prompt], device=model.context.device)
        images = image_inputs([row], len(prompt), model.context.device)
        written = write(given, room, do_sample=False, pad_token_id=tokenizer.eos_token_id, **images)
        answer = tokenizer.decode(written[0, len(prompt) :].tolist(), skip_special_tokens=True)
        found.append((tokenizer.decode(prompt, skip_special_tokens=bool(images)), answer))
    return found
