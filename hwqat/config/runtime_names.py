"""The names that people call each runtime by. `target` and `export --format` take them all, in any case."""

import re

USUAL_NAMES = {
    "transformers": ("hf", "huggingface"),
    "llama.cpp": ("gguf", "ollama", "lm-studio"),
    "vllm": (),
    "mlx": ("mlx-lm",),
    "executorch": ("pte",),
}


def runtime_named(written: str) -> str | None:
    """Return the value of `target` that a name stands for, whatever its case and punctuation."""
    for runtime, others in USUAL_NAMES.items():
        if _letters(written) in map(_letters, (runtime, *others)):
            return runtime
    return None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
