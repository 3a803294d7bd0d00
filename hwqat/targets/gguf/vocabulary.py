"""A tokenizer in llama.cpp's terms."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gguf

from hwqat.data.messages import BadRow
from hwqat.data.templates import render
from hwqat.errors import UserError, first_few
from hwqat.sources.tokenizer import appends_eos, prepends_bos

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
NEVER_MERGED = -1e9
# llama.cpp ends an answer at the token of each of these roles. The last three are meant for filling in code.
STOP_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
OTHER_ROLES = {"bos": "bos", "unk": "unknown", "pad": "padding"}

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
    (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",  # Chinese characters and Japanese kana
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
        # This tokenizer has the line breaks themselves in its pattern, and not their escapes.
        "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ): "deepseek-v3",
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
        self.adds_bos = prepends_bos(tokenizer)
        self.notes: list[str] = []
        """Where llama.cpp's tokens differ from the tokenizer's."""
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
        self._fit_to_chat()
        self.notes += self._differences(spec)
        strips = any(one["lstrip"] or one["rstrip"] for one in spec["added_tokens"])
        self.splits_alike = not (self._is_sentencepiece or strips or self._splitter == "deepseek-v3")
        if appends_eos(tokenizer):
            self.notes.append(
                "The tokenizer appends its EOS token to all text. llama.cpp does not, or it could not answer."
            )

    def describe(self, writer: gguf.GGUFWriter, stops: list[int]) -> None:
        """Add the tokenizer and the stop tokens to a file."""
        tokenizer, merges = self._tokenizer, self._merges
        writer.add_tokenizer_model(self._model)
        writer.add_tokenizer_pre(self._splitter)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self._types)
        if self._is_phi3:
            writer.add_name("phi3")  # only by this name does llama.cpp strip the blanks after a special token
        if self._model == "llama":
            # llama.cpp makes the merge whose result scores highest, where tokenizers makes the earliest.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks[t]) if t in ranks else NEVER_MERGED for t in self.tokens])
            writer.add_add_space_prefix(self._prefixes_space)
        else:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        special = dict(zip(STOP_ROLES, stops, strict=False))
        special |= {name: getattr(tokenizer, f"{role}_token_id") for role, name in OTHER_ROLES.items()}
        if special["bos"] is None:  # llama.cpp would take a token of its own choice
            special["bos"] = special.get("eos")
        for role, number in special.items():
            if number is not None and number < len(self.tokens):
                writer.add_uint32(f"tokenizer.ggml.{role}_token_id", number)
        if len(stops) > 1:
            writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # which Ollama's own engine reads
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        if isinstance(templates := tokenizer.chat_template, dict):
            writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
        elif templates:
            writer.add_chat_template(templates)

    @property
    def _is_phi3(self) -> bool:
        return self._strips and PHI3_TOKENS.issubset(self.tokens)

    def _fit_to_chat(self) -> None:
        """Choose the two switches that llama.cpp has for all text alike, so that a chat gets its tokens."""
        tokenizer, ids = self._tokenizer, []
        with suppress(BadRow):
            text = (
                render(tokenizer, [{"role": "user", "content": "a"}], True) if tokenizer.chat_template else ""
            )
            ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        if self.adds_bos and ids and ids[0] != tokenizer.bos_token_id:
            self.adds_bos = False
            self.notes.append("As in a chat with this model, llama.cpp puts no BOS token before plain text.")
        if self._model != "llama" or not (added := tokenizer.added_tokens_decoder):
            return
        in_chat = [added[number].content for number in ids if number in added]
        after = tokenizer.tokenize((in_chat or [tokenizer.eos_token or ""])[-1] + "a")
        if (follows := any(one.startswith(SPACE) for one in after)) == self._prefixes_space:
            return
        cause = "llama.cpp puts a blank before the first word and after each special token, or at neither."
        if in_chat:
            self._prefixes_space = follows
            self.notes.append(f"{cause} A chat has the right tokens, and plain text may begin with another.")
        else:
            self.notes.append(f"{cause} Plain text has the right tokens, but not after a special one.")

    def _differences(self, spec: dict[str, Any]) -> Iterator[str]:
        sides = ["lstrip"] if self._is_phi3 else ["lstrip", "rstrip"]
        if stripping := [one["content"] for one in spec["added_tokens"] if any(map(one.get, sides))]:
            yield f"llama.cpp keeps the blanks that the tokenizer strips beside {first_few(stripping)}."
        if self._prefixes_space and self._tokenizer.tokenize(" a") == self._tokenizer.tokenize("a"):
            yield "llama.cpp also puts a blank before a text that begins with one, unlike the tokenizer."
        if self._splitter == "deepseek-v3":
            yield "llama.cpp does not count ~ as a symbol, so it may split the text beside one differently."
        if any(step["type"] == "NFC" for step in _steps(spec["normalizer"], "normalizers")):
            yield "llama.cpp does not join a letter with a separate accent, as the tokenizer does (NFC)."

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
