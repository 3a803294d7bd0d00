"""Ollama's Modelfile. Ollama reads neither the chat template nor the sampling settings of a GGUF file."""

import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from hwqat.data.messages import BadRow
from hwqat.data.templates import render
from hwqat.sources.generation_settings import Sampling, listed
from hwqat.targets.gguf.architecture import Architecture

NAME = "Modelfile"
# Generation settings that Ollama has too, with its names for them.
FURTHER = {"max_new_tokens": "num_predict"}
FURTHER |= {name: name for name in ("typical_p", "presence_penalty", "frequency_penalty")}
LEAST_CONTEXT = 4096
CACHE_BYTES = 1 << 30  # Ollama allocates the whole cache at once
MARKS = {"system": "\U0010fffa", "user": "\U0010fffb", "assistant": "\U0010fffc"}  # private-use characters
SYSTEM, USER, ANSWER = ({"role": role, "content": mark} for role, mark in MARKS.items())
# Ollama writes these architectures' chats by code of its own, whatever the Modelfile says.
OWN_CODE = "gemma4", "nemotron_h", "nemotron_h_moe"
# What stands between two turns is one text, since templates differ in where one ends and the next begins.
TEMPLATE = """{{{{- if .System }}}}{before_system}{{{{ .System }}}}{after_system}
{{{{- else }}}}{opening}{{{{ end }}}}
{{{{- $last := `` }}}}
{{{{- range .Messages }}}}{{{{ if ne .Role `system` }}}}
{{{{- if eq .Role `assistant` }}}}{before_answer}
{{{{- else if $last }}}}{after_answer}{{{{ end }}}}
{{{{- .Content }}}}{{{{ $last = .Role }}}}
{{{{- end }}}}{{{{ end }}}}
{{{{- if ne $last `assistant` }}}}{prompt}{{{{ end }}}}"""


def context_that_fits(architecture: Architecture) -> int:
    """Return the model's context, or as much of it as a modest cache holds."""
    own = architecture.settings()
    heads = own.get("attention.head_count_kv", own["attention.head_count"])
    heads = sum(heads) if isinstance(heads, list) else heads * own["block_count"]
    token_bytes = 4 * max(heads, 1) * own.get("attention.key_length", architecture.head_size)
    return int(min(own["context_length"], max(LEAST_CONTEXT, CACHE_BYTES // token_bytes // 1024 * 1024)))


def parameter_lines(settings: Any, stops: Sequence[str], context: int) -> list[str]:
    """Return all that Ollama would otherwise choose itself, such as a repetition penalty of 1.1."""
    own = Sampling.of(settings)
    values = {"temperature": own.temperature, "top_k": own.top_k, "top_p": own.top_p, "min_p": own.min_p}
    values |= {"repeat_penalty": own.repetition_penalty, "repeat_last_n": context, "num_ctx": context}
    values |= {key: one for name, key in FURTHER.items() if (one := getattr(settings, name, None))}
    texts = filter(None, map(_quoted, [*stops, *listed(settings.stop_strings)]))
    return [
        *(f"PARAMETER {key} {one}" for key, one in values.items()),
        *(f"PARAMETER stop {one}" for one in texts),
    ]


def template_lines(tokenizer: Any, adds_bos: bool, architecture: str) -> tuple[list[str], list[str]]:
    """Return the lines that make Ollama write a chat as the tokenizer does, and notes on what they cannot.

    The chat template is a program in another language, so it is run on marks, and its texts are taken.
    """
    if not tokenizer.chat_template:
        return ['TEMPLATE "{{ .Prompt }}"'], []

    def texts(*messages: dict[str, str]) -> list[str]:
        """Return what the template writes around the messages, or nothing if it moves or drops one."""
        with suppress(BadRow):
            text = render(tokenizer, list(messages), True).removeprefix(
                tokenizer.bos_token if adds_bos else ""
            )
            pieces = re.split(f"([{''.join(MARKS.values())}])", text)
            return pieces[::2] if pieces[1::2] == [one["content"] for one in messages] else []
        return []

    if not ((single := texts(USER)) and (several := texts(USER, ANSWER, USER))):
        return [], ["The chat template cannot be restated for Ollama, which will guess at one."]
    opening, prompt = single
    # For a template without a system turn, training folds that text into the user's.
    before_system, after_system, _ = texts(SYSTEM, USER) or (opening, "\n\n", "")
    pieces = {
        "opening": opening,
        "before_system": before_system,
        "after_system": after_system,
        "prompt": prompt,
    }
    pieces |= {"before_answer": several[1], "after_answer": several[2]}
    lines = [f'TEMPLATE """{TEMPLATE.format_map({key: _go_text(one) for key, one in pieces.items()})}"""']
    default = re.fullmatch(f"{re.escape(before_system)}(.+){re.escape(after_system)}", opening, re.DOTALL)
    if default and (quoted := _quoted(default[1])):  # the template has it too, but here users can see it
        lines.append(f"SYSTEM {quoted}")
    gaps = {
        "is replaced by Ollama's own for this family": architecture in OWN_CODE,
        "takes no tools": "tools" in str(tokenizer.chat_template),
        "keeps today's date": "strftime_now" in str(tokenizer.chat_template),
        "writes a chat's later turns as it writes the first": several[::3] != single
        or (texts(SYSTEM, USER) and not texts(SYSTEM, USER, ANSWER, USER)),
    }
    return lines, [f"The Modelfile's template {gap}." for gap, is_found in gaps.items() if is_found]


def write_modelfile(files: Sequence[Path], lines: Sequence[str]) -> Path:
    """Write it beside the model's `files`, and return it. It replaces only the same model's, if unedited."""
    sources = [f"FROM {_quoted(f'./{one.name}') if ' ' in one.name else f'./{one.name}'}" for one in files]
    others = (f"{files[0].stem}{f'-{number}' if number > 1 else ''}.{NAME}" for number in count(1))
    path = files[0].with_name(NAME)
    while path.exists() and not _is_unedited(path, sources[0]):
        path = path.with_name(next(others))
    body = "".join(f"{line}\n" for line in (*sources, *lines)).encode()
    path.write_bytes(_heading(body) + body)
    return path


def _heading(body: bytes) -> bytes:
    return f"# ollama create NAME -f FILE (written by hwqat, checksum {zlib.crc32(body):08x})\n".encode()


def _is_unedited(path: Path, source: str) -> bool:
    heading, _, body = path.read_bytes().partition(b"\n") if path.is_file() else (b"", b"", b"")
    return heading + b"\n" == _heading(body) and body.startswith(f"{source}\n".encode())


def _quoted(text: str) -> str | None:
    """Return the text as a Modelfile's value, or None. Its parser has no escapes, and drops other letters."""
    is_plain = all(one.isprintable() or one in "\n\t" for one in text) and '""' not in f'"{text}"'
    return None if not is_plain else f'"""{text}"""' if "\n" in text or '"' in text else f'"{text}"'


def _go_text(text: str) -> str:
    """Return an action of a Go template that prints the text, which can end neither it nor the value."""
    escapes = {"\n": "\\n", "\\": "\\\\", '"': "\\x22"}
    letters = (escapes.get(one, one if one.isprintable() else f"\\U{ord(one):08x}") for one in text)
    return '{{ "' + "".join(letters) + '" }}' if text else ""
