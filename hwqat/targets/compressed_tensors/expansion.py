"""The models whose layers transformers must expand as it loads them, where it keeps others packed."""

from collections.abc import Collection
from functools import lru_cache

import torch
from torch import nn

from hwqat.models.spec import ModelSpec


def expansion_cause(spec: ModelSpec, layers: Collection[str]) -> str:
    """Return what forces the model to be expanded with these layers quantized, or "" if nothing does."""
    kinds = (spec.structure.linear[name] for name in layers)
    if kind := next((kind for kind in kinds if kind is not nn.Linear), None):
        return f"{kind.__name__} layers"
    is_read = _reads_weights(spec, frozenset(layers))
    return "layers whose float weights transformers looks for" if is_read else ""


@lru_cache(2)
def _reads_weights(spec: ModelSpec, layers: frozenset[str]) -> bool:
    """Return whether the initialization, which runs on a loaded model too, reads a packed weight."""
    model = spec.skeleton()
    for name, module in model.named_modules():
        vars(module).pop("_is_hf_initialized", None)
        if name in layers:
            del module.weight
    try:
        with torch.device("meta"):
            model.initialize_weights()
    except AttributeError:
        return True
    return False
