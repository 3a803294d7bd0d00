"""What a runtime is tried on: a chat prompt with digits, blanks and special tokens, and a long answer."""

from contextlib import suppress
from dataclasses import dataclass, field
from inspect import signature
from typing import Any, Self

import torch
from torch import Tensor

from hwqat.data.messages import BadRow
from hwqat.data.templates import render
from hwqat.inference.generation import TextGenerator

QUESTION = "The log says:\n\n  1. 48 pupils,  3 teachers\n\t2. 1,250 kg of fish in   2019\nWhat's it like?"
ANSWER = (
    "The harbour town woke before the sun did. Fishermen carried their nets down to the water, and the baker "
    "on the corner set out the first loaves of the day. By seven o'clock the market was full of people who "
    "had come to buy fish, bread and fruit, and to hear the news from the other side of the island. A ferry "
    "leaves for the mainland twice a day, and the crossing takes about two hours when the sea is calm. In "
    "winter, storms can keep it in port for a week, so most families store enough food to last until the "
    "weather improves. The school has 48 pupils and three teachers, one of whom also runs the library. Many "
    "of the young people leave to study in the city, but more of them come back than one might expect. They "
    "say that they miss the quiet, the long summer evenings and the sound of the waves at night."
)
FAR_TOKENS = 1024
PLACES = 24  # near the start, and as many at the end


@dataclass(frozen=True)
class Probe:
    messages: list[dict[str, str]]
    """The chat, or empty for a model that takes none."""
    prompt: str
    prompt_ids: list[int]
    ids: Tensor
    """The prompt, and then the answer's words in ever new orders. To copy a repeat is too easy to fail at."""
    places: list[int]
    """The tokens after which the predictions are compared: the near ones, then the far ones."""
    stops: list[int]

    @classmethod
    def of(cls, tokenizer: Any, vocabulary: int, length: int, stops: list[int]) -> Self:
        messages, prompt, ids = [], QUESTION, TextGenerator.text_prompt(tokenizer, QUESTION)
        with suppress(BadRow):
            if tokenizer.chat_template:
                prompt = render(tokenizer, chat := [{"role": "user", "content": QUESTION}], True)
                messages, ids = chat, tokenizer(prompt, add_special_tokens=False)["input_ids"]
        words, chance = ANSWER.split(), torch.Generator().manual_seed(0)
        starts = torch.randint(len(words), (length // 4,), generator=chance).tolist()
        text = " ".join([ANSWER, *(word for start in starts for word in words[start : start + 6])])
        answer = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        whole = torch.tensor([*ids[-(length // 2) :], *answer][:length]).clamp(max=vocabulary - 1)
        first, count = min(len(ids), length // 2) - 1, min(PLACES, len(whole) // 4)
        places = [*range(first, first + count), *range(len(whole) - count, len(whole))]
        return cls(messages, prompt, ids, whole, places, [one for one in stops if one < vocabulary])

    def predictions(self, model: Any) -> Tensor:
        """Return a transformers model's (places, vocabulary) log-probabilities."""
        places = torch.tensor(self.places)
        some = {"logits_to_keep": places} if "logits_to_keep" in signature(model.forward).parameters else {}
        logits: Tensor = model(input_ids=self.ids[None], use_cache=False, **some).logits[0]
        return (logits if len(logits) == len(places) else logits[places]).float().log_softmax(-1)


@dataclass(frozen=True)
class Predicted:
    """What a runtime made of a probe."""

    runtime: str
    """Its name, and its release if it tells that."""
    log_probabilities: Tensor | None = None
    """(places, vocabulary), with -inf for those that it does not tell. None if it only took the model in."""
    unstopped: list[int] = field(default_factory=list)
    """The stop tokens that it writes on after."""
    remarks: list[str] = field(default_factory=list)
    rounds_states: bool = False
    """Whether it keeps all hidden states in 16 bits, and not only the inputs of its products."""
    is_approximate: bool = False
    """Whether it is known to compute this family a little differently."""
