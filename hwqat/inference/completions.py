"""Greedy completions of many prompts, with those of about one length in a batch."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import torch

from hwqat.data.batches import image_inputs
from hwqat.data.samples import Sample
from hwqat.inference.generation import TextGenerator
from hwqat.inference.sampling import OPEN, Sampler
from hwqat.models.prediction import LanguageModel

# A batch is read at once up to its shortest prompt's end, and from there a token at a time.
LENGTHS_IN_A_BATCH = 64


def complete(
    model: LanguageModel, prompts: Sequence[Sample], lengths: Sequence[int], stops: Collection[int]
) -> list[list[int]]:
    """Return what follows each prompt, up to and with a stop token, or until the row has its length."""
    found: list[list[int]] = [[] for _ in prompts]
    for places in _batches(prompts, lengths):
        rows = _write(model, [prompts[one] for one in places], max(lengths[one] for one in places), stops)
        for place, row in zip(places, rows, strict=True):
            new = row[len(prompts[place]) : lengths[place]]
            found[place] = new[: next((count for count, one in enumerate(new, 1) if one in stops), None)]
    return found


def _batches(prompts: Sequence[Sample], lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yield the places of the prompts that have room to go on. One with images is a batch of its own."""
    places = [place for place, prompt in enumerate(prompts) if len(prompt) < lengths[place]]
    yield from ([place] for place in places if prompts[place].pictures)
    texts = sorted((len(prompts[place]), place) for place in places if not prompts[place].pictures)
    for _, alike in groupby(texts, lambda one: (one[0] - texts[0][0]) // LENGTHS_IN_A_BATCH):
        yield [place for _, place in alike]


def _write(
    model: LanguageModel, prompts: list[Sample], length: int, stops: Collection[int]
) -> list[list[int]]:
    device, ids = model.context.device, [prompt.table[0].tolist() for prompt in prompts]
    if images := image_inputs(prompts, len(prompts[0]), device):
        ends = {"eos_token_id": list(stops), "pad_token_id": min(stops)}
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
        given = torch.tensor(ids, device=device)
        return TextGenerator(model)(given, length - len(ids[0]), **ends, **greedy, **images).tolist()
    given = torch.tensor([[*one, *[OPEN] * (length - len(one))] for one in ids])
    return list(Sampler(model, "Answering", top_k=1, stops=stops)(given, torch.zeros(given.shape)))
