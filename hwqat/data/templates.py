"""Messages to text by a model's chat template, whether that takes plain content or only a list of parts."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from hwqat.data.messages import BadRow, Message

PLACEHOLDER = "\U0010fffd"  # a private-use character, which no template has


def render(
    tokenizer: Any,
    messages: list[Message],
    add_generation_prompt: bool = False,
    image: str = "",
    **options: Any,
) -> str:
    """Return the template's text for the messages. Where a content has the text `image`, it gets one."""
    is_needed = _needs_parts(tokenizer, str(tokenizer.chat_template))
    if is_needed or (image and image_text(tokenizer) is not None):
        messages = [_in_parts(message, image, is_needed) for message in messages]
    return _applied(tokenizer, messages, add_generation_prompt=add_generation_prompt, **options)


def prompt_format(tokenizer: Any) -> str | None:
    """Return the text that a chat model is given for one question, or None for another model."""
    with suppress(BadRow):
        return render(tokenizer, [{"role": "user", "content": "{prompt}"}], True)
    return None


def image_text(tokenizer: Any) -> str | None:
    """Return what the template writes for an image: "" if it moves that, and None if it takes none."""
    return _image_text(tokenizer, str(tokenizer.chat_template))


@lru_cache(4)
def _image_text(tokenizer: Any, _template: str) -> str | None:
    parts = [_text(PLACEHOLDER), {"type": "image"}, _text(PLACEHOLDER)]
    if len(text := _render_question(tokenizer, parts).split(PLACEHOLDER)) != 3:
        return None
    return text[1] if text[1].strip() else ""


@lru_cache(4)
def _needs_parts(tokenizer: Any, _template: str) -> bool:
    plain = PLACEHOLDER in _render_question(tokenizer, PLACEHOLDER)
    return not plain and PLACEHOLDER in _render_question(tokenizer, [_text(PLACEHOLDER)])


def _in_parts(message: Message, image: str, always: bool) -> Message:
    content = message.get("content")
    if not isinstance(content, str) or not (always or image in content):
        return message
    first, *rest = content.split(image) if image else [content]
    parts = [_text(first), *(part for text in rest for part in ({"type": "image"}, _text(text)))]
    return message | {"content": [part for part in parts if part != _text("")] or parts}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _render_question(tokenizer: Any, content: Any) -> str:
    with suppress(BadRow):
        return _applied(tokenizer, [{"role": "user", "content": content}])
    return ""


def _applied(tokenizer: Any, messages: list[Message], **options: Any) -> str:
    try:
        text: str = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # a template is a program
        raise BadRow(f"the model's chat template refuses this conversation: {error}") from error
    return text
