"""Conversations to tokens through the model's own chat template, with the assistant's turns marked."""

from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from hwqat.data.rows import BadRow, Message
from hwqat.data.samples import IGNORE, Sample

# For base models. It is saved with the result, so that it is later prompted as it was trained.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\n' + message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
PLACEHOLDER = "\U0010fffd"  # a private-use character, which no template has


def render(tokenizer: Any, messages: list[Message], add_generation_prompt: bool = False) -> str:
    try:
        text: str = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt
        )
    except (TemplateError, TypeError) as error:
        raise BadRow(f"the model's chat template refuses this conversation: {error}") from error
    return text


def tokenize_chat(tokenizer: Any, messages: list[Message], learnt: list[int]) -> Sample:
    """Label the messages whose indexes are `learnt`, each up to and with the token that ends its turn.

    Few templates mark these spans, and many render a prefix of a conversation otherwise than the whole.
    So a message's span is what changes in the whole text when a placeholder takes its place.
    """
    text = render(tokenizer, messages)
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, offsets = encoding["input_ids"], encoding["offset_mapping"]
    labels = [IGNORE] * len(ids)
    special = tokenizer.added_tokens_decoder
    for index in learnt:
        blank = {"role": messages[index]["role"], "content": PLACEHOLDER}
        other = render(tokenizer, [*messages[:index], blank, *messages[index + 1 :]])
        if PLACEHOLDER not in other:
            raise BadRow(f"the model's chat template leaves out message {index + 1}, so it cannot be learnt")
        start = len(commonprefix([text, other]))
        end = len(text) - len(commonprefix([text[start:][::-1], other[start:][::-1]]))
        inside = [i for i, (first, last) in enumerate(offsets) if last > start and first < end]
        if not inside:
            continue
        stop = inside[-1] + 1
        after = next((i for i in range(stop, len(offsets)) if text[slice(*offsets[i])].strip()), None)
        if after is not None and ids[after] in special:
            stop = after + 1
        elif after is None and ids[stop - 1] != tokenizer.eos_token_id and tokenizer.eos_token_id is not None:
            # The template ends its last turn with nothing, and the model must still learn to stop.
            ids[stop:], labels[stop:] = [tokenizer.eos_token_id], [IGNORE]
            stop += 1
        labels[inside[0] : stop] = ids[inside[0] : stop]
    return Sample.of(ids, labels)
