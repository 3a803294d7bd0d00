"""`quant.size`: the bytes that a model may take, and the schemes that its weights can choose among."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hwqat.budget.limit import Serving
from hwqat.grids.scheme import Scheme
from hwqat.models.assignment import Assignment

FLOAT = "float"


@dataclass(frozen=True)
class Option:
    scheme: Scheme | None
    """None is float."""
    bytes: int

    @property
    def name(self) -> str:
        return self.scheme.name if self.scheme else FLOAT


@dataclass(frozen=True)
class Choice:
    """For weights that must have one scheme, such as the two names of a tied table."""

    keys: tuple[str, ...]
    options: tuple[Option, ...]


@dataclass(frozen=True)
class Budget:
    bytes: int
    fixed_bytes: int
    """Of all in the files that no choice covers."""
    choices: Sequence[Choice]
    rest: Assignment
    """For the weights that have no choice."""
    serving: Serving | None = None

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + sum(min(one.bytes for one in choice.options) for choice in self.choices)

    @property
    def most_bytes(self) -> int:
        return self.fixed_bytes + sum(max(one.bytes for one in choice.options) for choice in self.choices)

    def picked(self, names: Mapping[str, str]) -> list[Option]:
        """Return each choice's option. `names` has its name, under the choice's first key."""
        return [next(one for one in own.options if one.name == names[own.keys[0]]) for own in self.choices]

    def assignment(self, names: Mapping[str, str]) -> Assignment:
        """Return the assignment of those options, whose main scheme is the one that most weights have."""
        structure, picked = self.rest.structure, zip(self.choices, self.picked(names), strict=True)
        chosen = {**self.rest.schemes, **{key: one.scheme for choice, one in picked for key in choice.keys}}
        schemes, counts = {key: scheme for key, scheme in chosen.items() if scheme}, Counter[Scheme]()
        for key, scheme in schemes.items():
            counts[scheme] += structure.shapes[key].numel() * (structure.role(key) == "linear")
        found = Assignment.of(structure, counts.most_common(1)[0][0], schemes, self.rest.target)
        return replace(found, activations=self.rest.activations, kv_cache=self.rest.kv_cache)
