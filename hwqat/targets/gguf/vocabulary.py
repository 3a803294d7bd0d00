"""A tokenizer in llama.cpp's terms, taken from what transformers runs and not from the files it came from."""

import json
import re
from typing import Any

import gguf

from hwqat.errors import UserError

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
NEVER_MERGED = -1e9
STOP_ROLES = "eos", "eot", "eom"

# llama.cpp has each way of splitting text built in, and a file names one. These are the tokenizers' patterns.
_SHORTS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_SHORTS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS, _BLANKS = r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (rf"{_WORDS}\p{{N}}{{1,3}}{_SIGNS}[\r\n]*{_BLANKS}",): "llama-bpe",
    (rf"{_WORDS}\p{{N}}{_SIGNS}[\r\n]*{_BLANKS}",): "qwen2",
    (rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}{_SIGNS}[\r\n/]*{_BLANKS}",): "tekken",
    (rf"{_SHORTS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*{_BLANKS}",): "qwen35",
    (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_SHORTS}?|{_LEAD}{_UPPER}+{_LOWER}*{_SHORTS}?|\p{{N}}{{1,3}}"
        rf"{_SIGNS}[\r\n/]*{_BLANKS}",
    ): "gpt-4o",
}
# llama.cpp prints no control token, and its parser of Gemma 4's thoughts and tool calls must see these.
PRINTED = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    '<|"|>',
)
PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, architecture: str) -> None:
        """Read a tokenizer, for an embedding of `size` rows, which may be padded."""
        self._tokenizer = tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        spec: Any = json.loads(backend.to_str()) if backend else {"model": {"type": type(tokenizer).__name__}}
        if spec["model"]["type"] != "BPE":
            raise UserError(f"hwqat writes GGUF for BPE tokenizers, and this one is {spec['model']['type']}.")
        self._merges = spec["model"]["merges"]
        self._is_sentencepiece = spec["model"]["byte_fallback"]
        self._splitter = "default" if self._is_sentencepiece else _splitter(spec["pre_tokenizer"])
        if self._splitter == "llama-bpe" and not spec["model"]["ignore_merges"]:
            self._splitter = "dbrx"  # the same, but it merges even a word that is a token, as Granite 4 does
        self._model = "llama" if self._is_sentencepiece else "gpt2"
        self._prefixes_space = self._is_sentencepiece and tokenizer.tokenize("a")[0].startswith(SPACE)
        if architecture == "gemma4" and self._is_sentencepiece and not self._prefixes_space:
            self._model = self._splitter = "gemma4"
        self._strips = any(added["rstrip"] for added in spec["added_tokens"])
        for step in _steps(spec["normalizer"], "normalizers"):
            if step["type"] not in (("Prepend", "Replace") if self._is_sentencepiece else ("NFC",)):
                raise UserError(f"llama.cpp cannot apply this tokenizer's {step['type']} normalizer.")
        self.tokens = [f"[PAD{number}]" for number in range(size)]
        self._types = [gguf.TokenType.UNUSED] * size
        for token, number in spec["model"]["vocab"].items():
            is_byte = self._is_sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
            self._put(number, token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL)
        for added in spec["added_tokens"]:
            number, token = added["id"], added["content"]
            if added["special"] and token not in PRINTED:
                is_unknown = self._is_sentencepiece and number == tokenizer.unk_token_id
                self._put(number, token, gguf.TokenType.UNKNOWN if is_unknown else gguf.TokenType.CONTROL)
            elif not (self._is_sentencepiece and SPACE in token):  # or it would print as it is spelt
                self._put(number, token, gguf.TokenType.USER_DEFINED)

    def describe(self, writer: gguf.GGUFWriter, stops: int | list[int] | None) -> list[str]:
        """Add the tokenizer and the stop tokens `stops` to a file. Return those that it has no place for."""
        tokenizer, merges = self._tokenizer, self._merges
        writer.add_tokenizer_model(self._model)
        writer.add_tokenizer_pre(self._splitter)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self._types)
        if self._strips and PHI3_TOKENS.issubset(self.tokens):
            writer.add_name("phi3")  # only by this name does llama.cpp strip the blanks after a special token
        if self._model == "llama":
            # llama.cpp makes the merge whose result scores highest, where tokenizers makes the earliest.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks[t]) if t in ranks else NEVER_MERGED for t in self.tokens])
            writer.add_add_space_prefix(self._prefixes_space)
        else:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        stops = [stops] if isinstance(stops, int) else stops or []
        ends = list(dict.fromkeys(n for n in (tokenizer.eos_token_id, *stops) if n is not None))
        special = dict(zip(STOP_ROLES, ends, strict=False))
        special |= {role: getattr(tokenizer, f"{role}_token_id") for role in ("bos", "unk", "pad")}
        if special["bos"] is None:  # llama.cpp would take a token of its own choice
            special["bos"] = special.get("eos")
        for role, number in special.items():
            if number is not None and number < len(self.tokens):
                getattr(writer, f"add_{role}_token_id")(number)
        framed = tokenizer("a").input_ids
        writer.add_add_bos_token(framed[0] == tokenizer.bos_token_id)
        writer.add_add_eos_token(framed[-1] == tokenizer.eos_token_id)
        if isinstance(templates := tokenizer.chat_template, dict):
            writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
        elif templates:
            writer.add_chat_template(templates)
        return [self.tokens[number] for number in ends[len(STOP_ROLES) :] if number < len(self.tokens)]

    def _put(self, number: int, token: str, kind: gguf.TokenType) -> None:
        if number < len(self.tokens):  # Gemma 3's tokenizer has an image token that its text model lacks
            self.tokens[number], self._types[number] = token, kind


def _splitter(pre_tokenizer: dict[str, Any] | None) -> str:
    steps, found = _steps(pre_tokenizer, "pretokenizers"), []
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            found += ["words"] if step["use_regex"] else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            found.append("digits")
        else:
            found.append(step.get("pattern", {}).get("Regex", step["type"]))
    if tuple(found) not in SPLITTERS:
        raise UserError(
            f"This tokenizer splits text in none of the ways that hwqat can name to llama.cpp "
            f"({', '.join(SPLITTERS.values())}): {json.dumps(pre_tokenizer)}"
        )
    return SPLITTERS[tuple(found)]


def _steps(stage: dict[str, Any] | None, plural: str) -> list[dict[str, Any]]:
    return list(stage.get(plural, [stage])) if stage else []
