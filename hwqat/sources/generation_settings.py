"""How a model is meant to write: where it stops, and how it chooses each token."""

import copy
import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from transformers import GenerationConfig

from hwqat.data.messages import BadRow
from hwqat.data.templates import PLACEHOLDER, render
from hwqat.models.spec import quiet
from hwqat.sources.location import Location
from hwqat.sources.reading import reading

GENERATION = "generation_config.json"
# Those that change which tokens are written, each with the value that changes nothing.
NEUTRAL = {
    **dict.fromkeys(("num_beams", "typical_p", "repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "min_p", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("xtc_probability", "mirostat"), 0),
    "max_length": 20,  # transformers' own, which older releases saved
    **dict.fromkeys(("max_new_tokens", "max_time", "stop_strings", "top_h", "watermarking_config")),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}
USUAL = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # what transformers samples with


@dataclass(frozen=True)
class Sampling:
    """The settings that most runtimes have. A temperature of 0 is greedy."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float

    @classmethod
    def of(cls, settings: Any) -> Self:
        """Read a generation config. One that gives a temperature and leaves out do_sample means to sample."""
        given = {name: getattr(settings, name) for name in USUAL if getattr(settings, name) is not None}
        samples = given.items() - USUAL.items() if settings.do_sample is None else settings.do_sample
        temperature, top_k, top_p = (USUAL | given).values()
        penalty = float(settings.repetition_penalty or 1)
        return cls(float(temperature if samples else 0), int(top_k), top_p, settings.min_p or 0.0, penalty)


def load_generation_config(places: Iterable[Location], model: Location) -> Any:
    """Return the first that the `places` have, or else the one that the model's `config.json` implies."""
    for at in places:
        if file := at.file(GENERATION):
            with reading(GENERATION, at.name), quiet():
                return GenerationConfig.from_dict(json.loads(file.read_bytes()))
    file = model.file("config.json")
    with reading("config", model.name), quiet():
        return GenerationConfig.from_model_config(json.loads(file.read_bytes()) if file else {})


def stop_tokens(tokenizer: Any, settings: Any, config: Any) -> list[int]:
    """Return the tokens that end an answer, wherever the model says so: the generation config's first."""
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    in_config = [getattr(one, "eos_token_id", None) for one in (config, config.get_text_config())]
    # A config that was never told its tokenizer has its family's default here, which may be any token.
    others = [token for one in in_config for token in listed(one) if token in special]
    found = [*listed(settings.eos_token_id), *listed(tokenizer.eos_token_id), *_turn_end(tokenizer, special)]
    return list(dict.fromkeys([*found, *(token for token in others if token != tokenizer.bos_token_id)]))


def with_stops(settings: Any, stops: list[int]) -> Any:
    if stops != listed(settings.eos_token_id):
        settings = copy.deepcopy(settings)
        settings.eos_token_id = stops
    return settings


def settings_but(settings: Any, held: Collection[str]) -> list[str]:
    """Return as NAME=VALUE the settings that change what is written, but for the `held` and the `USUAL`."""
    values = {name: getattr(settings, name, None) for name in NEUTRAL if name not in held}
    return [f"{name}={one}" for name, one in values.items() if one not in (None, [], NEUTRAL[name])]


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _turn_end(tokenizer: Any, special: set[int]) -> list[int]:
    """Return the special token that the chat template writes right after the last answer, if any."""
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": PLACEHOLDER}]
    with suppress(BadRow):
        after = render(tokenizer, turns).partition(PLACEHOLDER)[2] if tokenizer.chat_template else ""
        return [
            one for one in tokenizer(after.strip(), add_special_tokens=False).input_ids[:1] if one in special
        ]
    return []
