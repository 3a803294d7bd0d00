"""A tiny language, and a tokenizer for it."""

import random
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

VOCABULARY = 320
SUBJECTS = ("the cat", "a dog", "the old king", "my sister", "one small bird")
VERBS = ("sees", "follows", "paints", "remembers")
TEMPLATE = (
    "{% for message in messages %}{{ '<|start|>' + message.role + '\n' + message.content + '<|end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)


def sentences(chance: random.Random, count: int) -> str:
    words = SUBJECTS, VERBS, SUBJECTS
    return " ".join(" ".join(map(chance.choice, words)) + "." for _ in range(count))


def make_tokenizer(special: Mapping[str, str] | None = None, template: str = TEMPLATE) -> Any:
    """Return a tokenizer. `special` tokens go by attribute, and take the ids after the `VOCABULARY`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([sentences(random.Random(0), 100), *["user", "assistant"] * 100], trainer)
    more: dict[str, Any] = {"extra_special_tokens": dict(special)} if special else {}
    tokenizer.add_special_tokens(list((special or {}).values()))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>", chat_template=template, **more
    )
