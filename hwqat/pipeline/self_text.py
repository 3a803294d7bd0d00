"""`self` data: varied text that the float model writes, so that a run needs no data of its own."""

from collections.abc import Iterator
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from hwqat.data.chat import PLACEHOLDER, render
from hwqat.data.samples import Sample
from hwqat.data.splits import Splits
from hwqat.data.tokenizing import opening_tokens
from hwqat.models.generation import TextGenerator
from hwqat.models.prediction import LanguageModel
from hwqat.terminal import progress

MAX_ROWS_AT_ONCE = 160


def write_self_text(float_model: LanguageModel, tokenizer: Any, data: Splits, seed: int) -> Iterator[Sample]:
    """Sample at temperature 1, past any end of text, until each row is full."""
    rows, length = data.self_eval_rows + data.self_rows, data.self_length
    if not rows:
        return
    model, device = float_model.module, float_model.context.device
    random = np.random.default_rng(seed)
    openings = _openings(tokenizer, model.get_input_embeddings().weight.shape[0], rows, random)
    draws = torch.from_numpy(random.random((rows, length), dtype=np.float32))
    rounds = ceil(rows / _rows_at_once(model, length))
    # torch's attention kernels are tiled for long queries. For one token a row, plain products are faster.
    attention = model.config._attn_implementation
    if not float_model.context.model_kernels.attention:
        model.set_attn_implementation("eager")
    # Its own settings, such as a repetition penalty, would fill in whatever is not set here.
    settings, model.generation_config = model.generation_config, GenerationConfig()
    generate = TextGenerator(float_model)
    try:
        with progress("Writing", rounds * (length - 1)) as advance:
            for chosen in np.array_split(np.arange(rows), rounds):
                given = torch.full((len(chosen), length), -1)
                for row, index in enumerate(chosen):
                    given[row, : len(openings[index])] = torch.tensor(openings[index][:length])
                written = _write(generate, given.to(device), draws[chosen].to(device), advance)
                yield from map(Sample.of, written.tolist())
    finally:
        model.generation_config = settings
        model.set_attn_implementation(attention)


def _write(generate: TextGenerator, given: Tensor, draws: Tensor, advance: Any) -> Tensor:
    """`given` is (rows, length), with -1 where the model is to choose, by the uniform number in `draws`."""

    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        # Inverting the distribution function takes one random number a row; multinomial takes one a token.
        place = ids.shape[1]
        cumulative = scores.softmax(-1).cumsum_(-1)
        drawn = torch.searchsorted(cumulative, draws[:, place, None] * cumulative[:, -1:])
        token = torch.where(given[:, place, None] < 0, drawn, given[:, place, None])
        advance("")
        return cumulative.zero_().scatter_(1, token.clamp(max=scores.shape[1] - 1), 1.0)

    return generate(given[:, :1], given.shape[1] - 1, do_sample=False, logits_processor=[choose])


def _openings(tokenizer: Any, vocabulary: int, rows: int, random: np.random.Generator) -> list[list[int]]:
    """A random first token makes a model write on anything. A chat model also invents conversations."""
    ordinary = np.setdiff1d(np.arange(min(len(tokenizer), vocabulary)), list(tokenizer.added_tokens_decoder))
    start = opening_tokens(tokenizer)
    openings = [[*start, int(token)] for token in random.choice(ordinary, rows)]
    if tokenizer.chat_template:
        chat_text = render(tokenizer, [{"role": "user", "content": PLACEHOLDER}])
        if chat := tokenizer(chat_text.partition(PLACEHOLDER)[0], add_special_tokens=False)["input_ids"]:
            openings[3::4] = [chat] * len(openings[3::4])
    return openings


def _rows_at_once(model: Any, length: int) -> int:
    """As many as keep the KV cache within the size of the weights in fp32, or 1 GB if that is more."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    per_row = 2 * config.num_hidden_layers * width * length * model.dtype.itemsize
    return int(min(MAX_ROWS_AT_ONCE, max(1, max(4 * model.num_parameters(), 1e9) // per_row)))
