"""The chat template that a trained model ships with, so that it is prompted as it was trained."""

import copy
from typing import Any

from hwqat.config.schema import TrainData
from hwqat.data.default_system import with_default_system
from hwqat.data.splits import Splits
from hwqat.plan_log import PlanLog


def trained_tokenizer(tokenizer: Any, config: TrainData, data: Splits, imitates: bool, log: PlanLog) -> Any:
    """Return the tokenizer with the template and the system message of training, or None if it has both.

    A run that only imitates changes nothing, unless data.system asks for it.
    """
    if not data.chat_template or (imitates and config.system is None):
        return None
    trained = copy.copy(tokenizer)
    trained.chat_template = data.chat_template
    if not tokenizer.chat_template:
        log.note("The result ships with the plain chat template that it is trained on.")
    if data.system_message is not None:
        if not (changed := with_default_system(trained, data.system_message)):
            log.note("The chat template cannot take a default system message, so send it with each chat.")
        elif changed.chat_template != trained.chat_template:
            log.note(
                "The system message of the training rows becomes the default of the result's chat template."
            )
            trained = changed
    if config.templates.user or config.alpaca_prompt:
        log.note("Only training wraps messages by data.templates or data.alpaca_prompt. Wrap yours alike.")
    return None if trained.chat_template == tokenizer.chat_template else trained
