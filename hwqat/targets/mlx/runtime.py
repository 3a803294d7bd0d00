"""Running a folder in mlx-lm."""

from pathlib import Path
from typing import Any

import numpy as np


def logits(folder: Path, ids: list[int], trust_remote_code: bool) -> np.ndarray[Any, Any]:
    """Return mlx-lm's (tokens, vocabulary) logits. The tokenizer is loaded too, as it is for any user."""
    import mlx.core as mx
    from mlx_lm import load

    model = load(str(folder), {"trust_remote_code": trust_remote_code})[0]
    if mx.default_device() == mx.cpu:
        mx.disable_compile()  # which would need a C++ compiler
        if any(type(module).__name__ == "SwitchLinear" for module in model.modules()):
            model.set_dtype(mx.float32)  # on a CPU, MLX multiplies float experts in nothing else
    return np.array(model(mx.array([ids]))[0].astype(mx.float32))
