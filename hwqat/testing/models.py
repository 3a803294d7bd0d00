"""A tiny random model of any of transformers' types."""

from pathlib import Path
from typing import Any

import torch

from hwqat.models.spec import auto_class, quiet
from hwqat.testing.configs import merged, tiny_config
from hwqat.testing.processors import PROCESSORS
from hwqat.testing.text import make_tokenizer


def make_model(
    folder: Path, family: str = "llama", dtype: torch.dtype = torch.float32, **changes: Any
) -> str:
    """Write a seeded model, of two blocks or one of each kind, with its tokenizer. Return the folder.

    `changes` are to its config. Those to a part of it are nested, as in `text_config={"head_dim": 32}`.
    The image-text families of `PROCESSORS` also get a processor.
    """
    processor = PROCESSORS.get(family)
    with torch.random.fork_rng(devices=[]), quiet():
        tokenizer = processor.write(Path(folder)) if processor else make_tokenizer()
        config = tiny_config(family, merged(processor.config(tokenizer) if processor else {}, changes))
        torch.default_generator.manual_seed(0)
        auto_class(config).from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
