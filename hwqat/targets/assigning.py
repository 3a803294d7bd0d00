"""Which scheme each weight of a model gets. Whatever the saved format could not hold is refused here."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hwqat.config.schema import Quantization
from hwqat.errors import UserError, first_few
from hwqat.grids.schemes import ASYMMETRIC, SCHEMES, Scheme, make_scheme
from hwqat.models.structure import check_patterns, linear_layers, matches
from hwqat.targets.compressed_tensors.experts import expert_stacks, stored_matrices

# transformers expands experts as it loads them, with no activations, zero points or scale for the layer.
FOR_EXPERTS = {"w4a8": "w4a16", "w8a8": "w8a16", "fp8": "w8a16", "nvfp4": "mxfp4"}


@dataclass(frozen=True)
class Assignment:
    main: Scheme
    linear: dict[str, Scheme]
    """By the name of the layer."""
    vocabulary: dict[str, Scheme]
    """By the name of the parameter: the embedding's and the head's, or neither."""
    experts: dict[str, Scheme]
    """By the name of the parameter."""

    def __str__(self) -> str:
        others = [scheme for scheme in self.linear.values() if scheme != self.main]
        parts = [str(self.main), *(f"{others.count(s)} layers {s}" for s in dict.fromkeys(others))]
        parts += [f"embedding and head {scheme}" for scheme in set(self.vocabulary.values())]
        return "; ".join(parts + [f"experts {scheme}" for scheme in set(self.experts.values())])


def assign(model: Any, config: Quantization, dtype: torch.dtype) -> Assignment:
    """`dtype` is that of the model's files."""
    chooser = _Chooser(config, dtype)
    linear, stacks = linear_layers(model), expert_stacks(model)
    check_patterns("quant.skip", config.skip, [_plain(name) for name, _ in model.named_modules()])
    check_patterns(
        "quant.layers", [pattern for pattern, _ in config.layer_schemes()], [*map(_plain, linear), *stacks]
    )
    chosen = {name: chooser.of(name) for name in linear if not matches(name, config.skip)}
    if not chosen:
        raise UserError("quant.skip leaves no linear layer to quantize.")
    unusual = next(
        (type(linear[name]).__name__ for name in chosen if type(linear[name]) is not nn.Linear), ""
    )
    assignment = Assignment(
        chooser.main, chosen, _vocabulary(model, chooser, bool(unusual)), _experts(model, chooser)
    )
    if unusual:
        _check_expandable(assignment, unusual)
    weights = {f"{name}.weight": scheme for name, scheme in chosen.items()}
    weights |= assignment.vocabulary | assignment.experts
    _check_groups({key: (model.get_parameter(key).shape[-1], scheme) for key, scheme in weights.items()})
    _check_mixture(set(weights.values()))
    return assignment


class _Chooser:
    def __init__(self, config: Quantization, dtype: torch.dtype) -> None:
        self.config = config
        names = [config.require_scheme(), *(name for _, name in config.layer_schemes())]
        in_bf16 = config.positive_scales or any(SCHEMES[name].is_fp4 for name in names)
        self.scale_dtype = torch.bfloat16 if in_bf16 else dtype
        name = config.require_scheme() + ("" if config.symmetric else ASYMMETRIC)
        self.main = make_scheme(name, config.group_size, self.scale_dtype)
        if config.positive_scales and self.main.is_standard:
            raise UserError(f"{name} fixes its own scales, so quant.positive_scales cannot apply.")

    def asked_for(self, layer: str) -> str | None:
        entries = reversed(self.config.layer_schemes())
        return next((name for pattern, name in entries if matches(layer, [pattern])), None)

    def of(self, layer: str) -> Scheme:
        name = self.asked_for(layer)
        return self.main if name in (None, self.config.scheme) else self.beside(name, self.config.symmetric)

    def beside(self, name: Any, symmetric: bool) -> Scheme:
        """Another scheme than the main one, with those of the settings that it leaves open."""
        if SCHEMES[name].is_standard:
            return make_scheme(name, scale_dtype=self.scale_dtype)
        group_size = self.config.group_size if SCHEMES[name].group_size else None
        return make_scheme(name + ("" if symmetric else ASYMMETRIC), group_size, self.scale_dtype)


def _vocabulary(model: Any, chooser: _Chooser, is_unusual: bool) -> dict[str, Scheme]:
    config, for_gguf = chooser.config, chooser.main.scales == "ggml"
    modules = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module in modules]
    skipped = [name for name in names if matches(name, config.skip)]
    if config.embedding == "float" or (
        config.embedding == "auto" and (skipped or is_unusual or not for_gguf)
    ):
        return {}
    if skipped:
        raise UserError(f"quant.embedding={config.embedding} covers {skipped[0]}, which quant.skip names.")
    if not isinstance(modules[0], nn.Embedding) or not isinstance(modules[1], nn.Linear):
        raise UserError("This model's embedding or head is of a kind of its own. Set quant.embedding=float.")
    four, eight = ("q4_0", "q8_0") if for_gguf else ("w4a16", "w8a16")
    scheme = chooser.beside(four if config.embedding == "int4" else eight, symmetric=True)
    return {f"{name}.weight": scheme for name in names}


def _experts(model: Any, chooser: _Chooser) -> dict[str, Scheme]:
    chosen = {}
    for key in expert_stacks(model):
        word, skipped = key.split(".")[-2], matches(key, chooser.config.skip)
        if not stored_matrices(model, key):
            if skipped:
                continue
            raise UserError(
                f"This family stores its mixture-of-experts weights ({key}) in a form that transformers "
                f"cannot load packed. To leave them in float, set quant.skip={word}."
            )
        if skipped:
            raise UserError(
                f"quant.skip names {key}, but transformers cannot load float experts in a quantized model. "
                f"quant.layers={word}=w8a16 comes nearest."
            )
        asked = chooser.asked_for(key)
        if asked in FOR_EXPERTS:
            raise UserError(
                f"transformers cannot load experts in {asked}. Use {FOR_EXPERTS[asked]} for {key}."
            )
        name = asked or chooser.config.require_scheme()
        chosen[key] = chooser.beside(FOR_EXPERTS.get(name, name), symmetric=True)
    if len(names := sorted({scheme.name for scheme in chosen.values()})) > 1:
        raise UserError(
            f"quant.layers gives the experts {' and '.join(names)}, "
            "but transformers loads them all in one scheme."
        )
    return chosen


def _check_expandable(assignment: Assignment, kind: str) -> None:
    """transformers must expand layers of another class than Linear as it loads, and does so in one way."""
    schemes = {*assignment.linear.values()}
    if with_activations := [scheme.name for scheme in schemes if scheme.activations]:
        raise UserError(
            f"This model has {kind} layers, for which the saved format cannot hold the quantized "
            f"activations of {with_activations[0]}. Use quant.scheme=w4a16."
        )
    if len(schemes) > 1 or assignment.vocabulary:
        raise UserError(
            f"This model has {kind} layers, with which the saved format holds one scheme only. "
            "Do without quant.layers and quant.embedding."
        )


def _check_groups(weights: dict[str, tuple[int, Scheme]]) -> None:
    uneven = {key: found for key, found in weights.items() if found[0] % (found[1].group_size or 1)}
    if not uneven:
        return
    _, scheme = next(iter(uneven.values()))
    widths = {_plain(key.removesuffix(".weight")): width for key, (width, s) in uneven.items() if s == scheme}
    sizes = () if scheme.is_standard else (8, 16, 32, 64, 128, 256)
    fitting = [str(n) for n in sizes if all(w % n == 0 for w, s in weights.values() if s == scheme)][-2:]
    cause = f"{scheme.name}'s group of " if scheme.is_standard else "quant.group_size="
    remedy = f"Use {' or '.join(fitting)}, or leave" if fitting else "Leave"
    raise UserError(
        f"{cause}{scheme.group_size} does not divide the input width "
        f"{', '.join(map(str, sorted(set(widths.values()))))} of {len(widths)} layers "
        f"({first_few(list(widths), 8)}).\n{remedy} them in float with quant.skip."
    )


def _check_mixture(schemes: set[Scheme]) -> None:
    fp4 = sorted(s.name for s in schemes if s.is_fp4)
    if fp4 and (finer := sorted(s.name for s in schemes if s.scale_dtype != torch.bfloat16)):
        raise UserError(
            f"A model with {fp4[0]} layers loads in bf16, which cannot hold the scales of {finer[0]}."
        )


def _plain(name: str) -> str:
    return name.removesuffix(".base_layer")
