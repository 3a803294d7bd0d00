"""Refusing what is not a causal language model, from its config and its class alone."""

import inspect
import re
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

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
OTHER_TASKS = re.compile(r"Classification|MaskedLM|QuestionAnswering|MultipleChoice|Reward|Embedding")


def check_config(name: str, config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        _refuse(name, config, "it is an encoder-decoder, and its encoder would be lost")
    if cause := CAUSES.get(config.model_type):
        _refuse(name, config, cause)
    if hasattr(config, "hwqat"):
        return
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder:
        _refuse(name, config, "it is an encoder, whose tokens attend to later ones too")
    if getattr(config.get_text_config(), "is_causal", True) is False:
        _refuse(name, config, "with is_causal=false, its tokens attend to later ones too")


def check_class(name: str, config: Any, model: Any) -> None:
    """Refuse a model that would come out as another class than it was saved as, or needs more than text."""
    built, stated = [kind.__name__ for kind in type(model).__mro__], config.architectures or []
    # A name that transformers lacks may be another for the same class, such as FSDPLlamaForCausalLM.
    if (
        stated
        and set(stated).isdisjoint(built)
        and (hasattr(transformers, stated[0]) or OTHER_TASKS.search(stated[0]))
    ):
        raise UserError(
            f"{name} was saved as a {stated[0]}, which hwqat does not take: it would come out as a "
            f"{built[0]}. If that is what it is, say so under architectures in its config.json."
        )
    arguments = inspect.signature(model.forward).parameters.values()
    named = (one for one in arguments if one.kind is one.POSITIONAL_OR_KEYWORD)
    if others := [one.name for one in named if one.default is one.empty and one.name != "input_ids"]:
        _refuse(name, model.config, f"it cannot run on text alone, but needs {others[0]}")


def _refuse(name: str, config: Any, cause: str) -> None:
    raise UserError(
        f"{name} is of the type {config.model_type}, which hwqat does not take: {cause}. "
        "It takes causal language models, with or without towers for images or audio."
    )
