"""Tiny generated models and data, on which any recipe runs offline in a moment."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hwqat.config.schema import Quantization
from hwqat.models.source import ModelSource
from hwqat.models.spec import quiet
from hwqat.targets.assigning import assign
from hwqat.targets.saving import save_model

SUBJECTS = ("the cat", "a dog", "the old king", "my sister", "one small bird")
VERBS = ("sees", "follows", "paints", "remembers")
TEMPLATE = (
    "{% for message in messages %}{{ '<|start|>' + message.role + '\n' + message.content + '<|end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Assets:
    """Paths of what `make_assets` wrote."""

    model: str
    teacher: str
    """Wider than the model, with a vocabulary padded to another size."""
    quantized: str
    """The model in w4a16."""
    text: str
    chat: str
    """Conversations of unequal length."""
    preferences: str

    @classmethod
    def at(cls, folder: Path) -> "Assets":
        names = "model", "teacher", "quantized", "text.txt", "chat.jsonl", "preferences.jsonl"
        return cls(*(str(folder / name) for name in names))

    def measuring(self) -> dict[str, Any]:
        return self._common() | {"data.eval": self.text}

    def training(self, data: str) -> dict[str, Any]:
        return self._common() | {
            "data.train": data,
            "train.steps": 3,
            "optimizer.lr": 1e-3,
            "report_samples": 0,
        }

    def _common(self) -> dict[str, Any]:
        return {"model": self.model, "dtype": "fp32", "data.max_seq_len": 48, "data.max_eval_tokens": 96}


def make_assets(folder: Path) -> Assets:
    folder.mkdir(parents=True, exist_ok=True)
    assets, chance = Assets.at(folder), random.Random(0)

    def turn(role: str) -> dict[str, str]:
        return {"role": role, "content": _sentences(chance, chance.randint(1, 3))}

    chats = [{"messages": [turn("user"), turn("assistant")]} for _ in range(24)]
    pairs = [
        {
            "prompt": _sentences(chance, 1),
            "chosen": _sentences(chance, 2),
            "rejected": "no " * chance.randint(1, 4),
        }
        for _ in range(24)
    ]
    Path(assets.text).write_text(_sentences(chance, 200), encoding="utf-8")
    for path, rows in (assets.chat, chats), (assets.preferences, pairs):
        Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    make_model(Path(assets.model))
    make_model(Path(assets.teacher), hidden_size=128, vocab_size=352)
    source = ModelSource(assets.model)
    model, assignment = source.load_with_transformers(), assign(source, Quantization(scheme="w4a16"))
    save_model(model, source, assignment, source.tokenizer, Path(assets.quantized))
    return assets


def make_model(
    folder: Path, family: str = "llama", dtype: torch.dtype = torch.float32, **changes: Any
) -> str:
    """A seeded two-layer model of any transformers family, with its tokenizer. Returns the folder."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    rest = {"num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.1}
    config = AutoConfig.for_model(family, **sizes | tokens | rest | {"tie_word_embeddings": True} | changes)
    with torch.random.fork_rng(devices=[]), quiet():
        torch.default_generator.manual_seed(0)
        AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return str(folder)


def _sentences(chance: random.Random, count: int) -> str:
    return " ".join(
        f"{chance.choice(SUBJECTS)} {chance.choice(VERBS)} {chance.choice(SUBJECTS)}." for _ in range(count)
    )


def _tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_sentences(random.Random(0), 100), *["user", "assistant"] * 100], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>", chat_template=TEMPLATE
    )
