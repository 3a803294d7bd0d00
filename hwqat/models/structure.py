"""Which layers of a model are quantized or adapted, with no knowledge of its family."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn
from transformers.pytorch_utils import Conv1D

from hwqat.errors import UserError, suggestion


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern, with or without wildcards, covers whole dotted parts of `name`."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def check_patterns(key: str, patterns: Sequence[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            endings = {name.rpartition(".")[2] for name in names}
            raise UserError(f"{key}: {pattern} matches no layer. {suggestion(pattern, endings)}")


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Every linear layer but the head and the insides of adapters."""
    head = model.get_output_embeddings()  # type: ignore[operator]
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and ".lora_" not in name
    }


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's Conv1D keeps its weight as (in, out)."""
    return isinstance(layer, Conv1D)
