"""From a size limit to each weight's options, with the bytes that they take in the target."""

from dataclasses import replace
from importlib.util import find_spec

from hwqat.budget.choices import Budget, Choice, Option
from hwqat.budget.limit import Serving, byte_limit
from hwqat.config.schema import Quantization
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import GRIDS, grid_of, make_side_scheme, may_replace
from hwqat.models.assignment import Assignment
from hwqat.targets.assigning import can_quantize_embeddings
from hwqat.targets.saving import store_of
from hwqat.targets.target import Store, Target


def plan_budget(config: Quantization, usual: Assignment, target: Target) -> Budget:
    """Return the budget for the `target`'s files. `usual` is what the config gives without one."""
    structure, store = usual.structure, store_of(target.spec, usual)
    free, named = dict.fromkeys(usual.schemes), [pattern for pattern, _ in config.layer_schemes()]
    embeddings = [f"{name}.weight" for name in structure.embeddings]
    if config.embedding == "auto" and can_quantize_embeddings(store, config, usual):
        free |= dict.fromkeys(embeddings)
    for key in list(free):
        if config.embedding != "auto" if key in embeddings else structure.selects(key, named):
            del free[key]
    options = {key: _schemes(key, config, usual, store, target) for key in free}

    def size(keys: tuple[str, ...], scheme: Scheme | None) -> int:
        schemes = dict.fromkeys(keys, scheme) if scheme else {}
        return sum(target.weight_bytes(replace(usual, schemes=schemes), key) for key in keys)

    choices, sets = [], [*map(list, structure.ties.items()), *store.sharing(usual), *target.sharing(usual)]
    for keys in _joined([[key] for key in free] + sets, list(structure.shapes)):
        if all(key in free for key in keys):
            common = [one for one in options[keys[0]] if all(one in options[key] for key in keys)]
            choices += [Choice(keys, tuple(Option(one, size(keys, one)) for one in common))] if common else []
    covered = {key for choice in choices for key in choice.keys}
    fixed = sum(target.weight_bytes(usual, key) for key in structure.shapes if key not in covered)
    budget = Budget(0, fixed + target.header_bytes(), choices, usual, Serving.of(config, target))
    return replace(budget, bytes=byte_limit(config, budget.serving, structure.parameters, budget.least_bytes))


def _schemes(
    key: str, config: Quantization, usual: Assignment, store: Store, target: Target
) -> list[Scheme | None]:
    """Return the schemes of the main one's family that both the store and the runtime hold there."""
    main, role = usual.main, usual.structure.role(key)
    if role == "embedding" and (grid_of(main).is_adjustable or grid_of(main).rounds_input_groups):
        names = list(grid_of(main).embedding_schemes.values())
    else:
        like = usual.schemes[key] if role == "experts" else main
        names = [name for name in store.schemes if may_replace(GRIDS[name].scheme, like)]
    symmetric, width = config.symmetric or role != "linear", target.unbroken_width(key)
    schemes = [make_side_scheme(name, config.group_size, symmetric, main.scale_dtype) for name in names]
    fitting = [one for one in schemes if width % grid_of(one).block_size == 0 and target.trains(one)]
    if usual.structure.layout(key).groups_outputs or not find_spec("gguf"):  # which has the codebooks
        fitting = [one for one in fitting if not grid_of(one).has_vectors]
    return [*fitting] if key in usual.schemes else [*fitting, None]


def _joined(sets: list[list[str]], order: list[str]) -> list[tuple[str, ...]]:
    """Return the unions of those sets that overlap."""
    unions: dict[str, frozenset[str]] = {}
    for keys in sets:
        union = frozenset(keys).union(*(unions.get(key, ()) for key in keys))
        unions |= dict.fromkeys(union, union)
    members: dict[frozenset[str], list[str]] = {}
    for key in filter(unions.__contains__, order):
        members.setdefault(unions[key], []).append(key)
    return [tuple(keys) for keys in members.values()]
