"""From the `quant` section of a config to each weight's scheme, within what a target can hold."""

from contextlib import suppress
from dataclasses import replace
from typing import cast

import torch
from torch import nn

from hwqat.config.schema import Quantization
from hwqat.errors import UserError, first_few
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import ASYMMETRIC, grid_of, make_scheme, make_side_scheme
from hwqat.models.assignment import DEFAULT_TARGET, Assignment
from hwqat.models.spec import ModelSpec
from hwqat.models.structure import ModelStructure, matches
from hwqat.targets.registry import RUNTIMES, SERVED, TARGETS, find_target
from hwqat.targets.target import Store


def assign(spec: ModelSpec, config: Quantization, runtime: str = DEFAULT_TARGET) -> Assignment:
    """Return each weight's scheme. `runtime` is the run's `target`."""
    structure, entries, name = spec.structure, config.layer_schemes(), config.main_scheme().name
    asked, names = config.scheme or name, {name, *(other for _, other in entries)}
    stacks = [key for key in structure.experts if not matches(key, config.skip)]
    target, store = _store_for(names, spec, stacks)
    scale_dtype = torch.bfloat16 if config.positive_scales else store.scale_dtype(names)
    main = make_scheme(name + ("" if config.symmetric else ASYMMETRIC), config.group_size, scale_dtype)
    if config.positive_scales and not grid_of(main).is_adjustable:
        raise UserError(f"{name} fixes its own scales, so quant.positive_scales cannot apply.")
    structure.check_patterns("quant.skip", config.skip, structure.modules)
    # A rounded router would send tokens to other experts.
    candidates = [layer for layer in structure.linear if layer not in structure.routers]
    structure.check_patterns("quant.layers", list(dict(entries)), [*candidates, *structure.experts])

    def asked_for(layer: str) -> str | None:
        matching = (other for pattern, other in reversed(entries) if structure.selects(layer, [pattern]))
        return next(matching, None)

    for_experts = RUNTIMES[runtime].for_experts if target == DEFAULT_TARGET and runtime in RUNTIMES else None
    if for_experts and not store.keeps_experts({key: asked_for(key) or name for key in stacks}):
        target, store = for_experts, cast(Store, find_target(for_experts)(spec))

    def chosen(key: str, usual: str = name) -> str | None:
        return store.scheme_for(key, asked, usual)

    def beside(other: str, symmetric: bool = True) -> Scheme:
        return make_side_scheme(other, config.group_size, symmetric, scale_dtype)

    spared = {*structure.sensitive, *structure.tower_layers}
    linear = [layer for layer in candidates if layer not in spared or asked_for(layer)]
    linear = [layer for layer in linear if not matches(layer, config.skip)]
    if not candidates:
        raise UserError(
            f"{spec.name} has no plain linear layer, so there is nothing that hwqat can quantize."
        )
    if not linear:
        raise UserError("quant.skip leaves no linear layer to quantize.")
    wanted = {f"{layer}.weight": asked_for(layer) or chosen(f"{layer}.weight") for layer in linear}
    schemes = {
        key: main if own == name else beside(own, config.symmetric) for key, own in wanted.items() if own
    }
    if for_embeddings := _embedding_scheme(structure, config, store.holds_embeddings(linear)):
        for key in (f"{layer}.weight" for layer in structure.embeddings):
            own = chosen(key, for_embeddings) if config.embedding == "auto" else for_embeddings
            schemes |= {key: beside(own)} if own else {}
    for key in structure.experts:
        own = asked_for(key) or chosen(key) if key in stacks else None
        if found := store.expert_scheme(key, own, bool(asked_for(key))):
            schemes[key] = beside(found)
    assignment = Assignment.of(structure, main, schemes, target)
    if not assignment.of_role("linear"):
        raise UserError(f"No block of {asked} divides the width of any layer. Choose another quant.scheme.")
    if asked != name or any(chosen(key) != name for key in wanted):
        assignment = replace(assignment, asked=asked)
    if config.kv_cache:
        assignment = replace(assignment, kv_cache=store.fp8_cache())
    store.check(assignment)
    _check_widths(assignment)
    for key, scheme in schemes.items():
        if grid_of(scheme).has_vectors and structure.layout(key).groups_outputs:
            raise UserError(f"This model's Conv1D layers can take {scheme.name} only with target=llama.cpp.")
    return assignment


def can_quantize_embeddings(store: Store, config: Quantization, assignment: Assignment) -> bool:
    with suppress(UserError):
        _embedding_scheme(assignment.structure, config.model_copy(update={"embedding": "int8"}), True)
        return store.holds_embeddings(assignment.of_role("linear"))
    return False


def _store_for(names: set[str], spec: ModelSpec, stacks: list[str]) -> tuple[str, Store]:
    """Return the first store that holds the schemes and, if any can, packs these `stacks` of experts."""
    found = []
    for name in (one for one in TARGETS if one != SERVED):
        with suppress(UserError):  # its package is not installed
            if issubclass(kind := find_target(name), Store) and names <= set(kind.schemes):
                if spec.structure.along_inputs and not kind.groups_inputs:
                    continue
                found.append((name, store := kind(spec)))
                if all(map(store.packs_experts, stacks)):
                    return name, store
    if not found and spec.structure.along_inputs:
        raise UserError(
            f"For llama.cpp, this model's Conv1D layers take only its grids, and not "
            f"{' and '.join(sorted(names))}. For another scheme, use the float model and another target."
        )
    if not found:
        raise UserError(f"No format holds {' and '.join(sorted(names))} in one model.")
    return found[0]


def _embedding_scheme(structure: ModelStructure, config: Quantization, is_held: bool) -> str | None:
    """Return the name of the embedding's and the head's scheme, or None if they stay in float."""
    skipped = [name for name in structure.embeddings if matches(name, config.skip)]
    name = grid_of(config.main_scheme()).embedding_schemes.get(config.embedding)
    if name is None or (config.embedding == "auto" and (skipped or not is_held)):
        return None
    if skipped:
        raise UserError(f"quant.embedding={config.embedding} covers {skipped[0]}, which quant.skip names.")
    kinds = (structure.embedding, nn.Embedding), (structure.head, nn.Linear)
    if not all(issubclass(structure.embeddings.get(layer, object), kind) for layer, kind in kinds):
        raise UserError("This model's embedding or head is of a kind of its own. Set quant.embedding=float.")
    return name


def _check_widths(assignment: Assignment) -> None:
    keys = {key.removesuffix(".weight"): key for key in assignment.schemes}
    for scheme, _, layers in assignment.groups():
        widths = {layer: assignment.structure.width(keys[layer]) for layer in layers}
        grid = grid_of(scheme)
        if not (uneven := {name: width for name, width in widths.items() if width % grid.block_size}):
            continue
        sizes = (8, 16, 32, 64, 128, 256) if grid.is_adjustable else grid.group_sizes
        fitting = [str(size) for size in sizes if all(width % size == 0 for width in widths.values())][-2:]
        cause = "quant.group_size=" if sizes else f"{scheme.name}'s group of "
        remedy = f"Use {' or '.join(fitting)}, or leave" if fitting else "Leave"
        raise UserError(
            f"{cause}{grid.block_size} does not divide the input width "
            f"{', '.join(map(str, sorted(set(uneven.values()))))} of {len(uneven)} layers "
            f"({first_few(list(uneven), 8)}).\n{remedy} them in float with quant.skip."
        )
