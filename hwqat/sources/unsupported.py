"""Refusing what is not a causal language model, from its config and its class alone."""

import inspect
from typing import Any

from hwqat.errors import UserError

# Nothing in these classes shows the cause before they run.
_BY_CAUSE = {
    "it cannot run on text alone": "idefics kosmos-2",
    "it predicts a robot's actions, and no text": "pi0 pi05",
    "it only drafts tokens from another model's states": "gemma4_assistant gemma4_unified_assistant",
    "it writes audio codes, and no text": "musicgen musicgen_melody",
    "it fills in text by diffusion": "diffusion_gemma",
    "it changes its logits in a way that is neither a scale nor a soft cap": "chameleon",
    "it classifies images": "shieldgemma2",
    "its tokens attend to later ones too": "cpmant xlnet",
}
CAUSES = {name: cause for cause, names in _BY_CAUSE.items() for name in names.split()}


def check_config(name: str, config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        _refuse(name, config, "it is an encoder-decoder, and its encoder would be lost")
    if cause := CAUSES.get(config.model_type):
        _refuse(name, config, cause)


def check_class(name: str, model: Any) -> None:
    arguments = inspect.signature(model.forward).parameters.values()
    named = (one for one in arguments if one.kind is one.POSITIONAL_OR_KEYWORD)
    if others := [one.name for one in named if one.default is one.empty and one.name != "input_ids"]:
        _refuse(name, model.config, f"it cannot run on text alone, but needs {others[0]}")


def _refuse(name: str, config: Any, cause: str) -> None:
    raise UserError(
        f"{name} is of the type {config.model_type}, which hwqat does not take: {cause}. "
        "It takes causal language models, with or without towers for images or audio."
    )
