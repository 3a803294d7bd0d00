"""Making a system message a chat template's default, so that every runtime prompts as training did."""

import copy
from contextlib import suppress
from typing import Any

from hwqat.data.messages import BadRow
from hwqat.data.templates import PLACEHOLDER, render

# Jinja for the new messages: with a system turn, with one in parts, and with its text in the user's turn.
FORMS = (
    "[{{'role': 'system', 'content': {0}}}] + messages",
    "[{{'role': 'system', 'content': [{{'type': 'text', 'text': {0}}}]}}] + messages",
    "[{{'role': 'user', 'content': {0} + '\\n\\n' + messages[0]['content']}}] + messages[1:]",
)
ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})  # which llama.cpp knows too


def with_default_system(tokenizer: Any, system: str) -> Any:
    """Return a tokenizer whose template adds `system` to a chat that has none, or None if no form does."""
    question = {"role": "user", "content": PLACEHOLDER}
    try:
        wanted = render(tokenizer, [{"role": "system", "content": system}, question], True)
    except BadRow:
        wanted = render(tokenizer, [question | {"content": f"{system}\n\n{PLACEHOLDER}"}], True)
    old, new = tokenizer.chat_template, copy.copy(tokenizer)
    settings = (form.format(f"'{system.translate(ESCAPES)}'") for form in FORMS)
    condition = "{%- if messages and messages[0]['role'] not in ['system', 'developer'] %}"
    for prefix in (
        "",
        *(f"{condition}{{%- set messages = {one} %}}{{%- endif %}}{{{{ '' }}}}" for one in settings),
    ):
        new.chat_template = (
            {key: prefix + one for key, one in old.items()} if isinstance(old, dict) else prefix + old
        )
        with suppress(BadRow):
            if render(new, [question], True) == wanted:
                return new
    return None
