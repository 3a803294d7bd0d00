"""Which layers of a model are quantized or adapted, with no knowledge of its family."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn
from transformers.pytorch_utils import Conv1D

from hwqat.errors import UserError, first_few, suggestion
from hwqat.quant.schemes import Scheme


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


def layers_to_quantize(model: nn.Module, scheme: Scheme, skip: Sequence[str]) -> dict[str, nn.Module]:
    """Raises if the saved format could not hold them, or if much of the model would be passed over."""
    linear = linear_layers(model)
    experts = [
        name
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and min(parameter.shape) > 1 and "conv" not in name
    ]
    check_patterns(
        "quant.skip", skip, [name.removesuffix(".base_layer") for name, _ in model.named_modules()]
    )
    if uncovered := [name for name in experts if not matches(name, skip)]:
        share = sum(model.get_parameter(name).numel() for name in uncovered) / sum(
            parameter.numel() for parameter in model.parameters()
        )
        raise UserError(
            f"{share:.0%} of this model is mixture-of-experts weights ({first_few(uncovered, 2)}), which "
            f"hwqat cannot quantize. To leave them in float, set quant.skip={uncovered[0].split('.')[-2]}."
        )
    chosen = {name: layer for name, layer in linear.items() if not matches(name, skip)}
    if not chosen:
        raise UserError("quant.skip leaves no linear layer to quantize.")
    unusual = {type(layer).__name__ for layer in chosen.values() if type(layer) is not nn.Linear}
    if scheme.activations and unusual:
        raise UserError(
            f"This model has {unusual.pop()} layers, for which the saved format cannot hold the quantized "
            f"activations of {scheme.name}. Use quant.scheme=w4a16."
        )
    _check_groups({name: layer.get_parameter("weight").shape[1] for name, layer in chosen.items()}, scheme)
    return chosen


def _check_groups(widths: dict[str, int], scheme: Scheme) -> None:
    size = scheme.group_size
    uneven = {
        name.removesuffix(".base_layer"): width for name, width in widths.items() if size and width % size
    }
    if uneven:
        fitting = [str(n) for n in (8, 16, 32, 64, 128, 256) if all(w % n == 0 for w in widths.values())][-2:]
        remedy = f"Use {' or '.join(fitting)}, or leave" if fitting else "Leave"
        raise UserError(
            f"quant.group_size={size} does not divide the input width "
            f"{', '.join(map(str, sorted(set(uneven.values()))))} of {len(uneven)} layers "
            f"({first_few(list(uneven), 8)}).\n{remedy} them in float with quant.skip."
        )
