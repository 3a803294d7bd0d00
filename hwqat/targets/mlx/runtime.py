"""Running a folder in mlx-lm."""

from pathlib import Path
from typing import Any

import numpy as np


def predict(
    folder: Path, ids: list[int], places: list[int], prompt: str, trust_remote_code: bool
) -> tuple[np.ndarray[Any, Any], list[int], list[int]]:
    """Return mlx-lm's logits after those `places`, its tokens for the `prompt`, and its stop tokens."""
    import mlx.core as mx
    from mlx_lm import load

    model, tokenizer = load(str(folder), {"trust_remote_code": trust_remote_code})[:2]
    if mx.default_device() == mx.cpu:
        mx.disable_compile()  # which would need a C++ compiler
    model.set_dtype(mx.float32)  # so that its rounding hides no fault
    logits = np.array(model(mx.array([ids]))[0][mx.array(places)])
    return logits, tokenizer.encode(prompt, add_special_tokens=False), list(tokenizer.eos_token_ids)
