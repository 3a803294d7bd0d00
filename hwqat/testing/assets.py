"""The models and data that the recipes' examples run on."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hwqat.config.schema import Quantization
from hwqat.sources.source import ModelSource
from hwqat.targets.assigning import assign
from hwqat.targets.saving import save_model
from hwqat.testing.models import make_model
from hwqat.testing.text import sentences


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
        short = {"train.steps": 3, "optimizer.lr": 1e-3, "report_samples": 0}
        return self._common() | {"data.train": data} | short

    def _common(self) -> dict[str, Any]:
        return {"model": self.model, "dtype": "fp32", "data.max_seq_len": 48, "data.max_eval_tokens": 96}


def make_assets(folder: Path) -> Assets:
    folder.mkdir(parents=True, exist_ok=True)
    assets, chance = Assets.at(folder), random.Random(0)

    def turn(role: str) -> dict[str, str]:
        return {"role": role, "content": sentences(chance, chance.randint(1, 3))}

    def pair() -> dict[str, str]:
        prompt, chosen = sentences(chance, 1), sentences(chance, 2)
        return {"prompt": prompt, "chosen": chosen, "rejected": "no " * chance.randint(1, 4)}

    chats = [{"messages": [turn("user"), turn("assistant")]} for _ in range(24)]
    pairs = [pair() for _ in range(24)]
    Path(assets.text).write_text(sentences(chance, 200), encoding="utf-8")
    for path, rows in (assets.chat, chats), (assets.preferences, pairs):
        Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    make_model(Path(assets.model))
    make_model(Path(assets.teacher), hidden_size=128, vocab_size=352)
    source = ModelSource(assets.model)
    model, assignment = source.load_with_transformers(), assign(source, Quantization(scheme="w4a16"))
    save_model(model, source, assignment, source.tokenizer, Path(assets.quantized))
    return assets
