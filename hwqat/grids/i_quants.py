"""llama.cpp's IQ1, IQ2 and IQ3 types, in which a code stands for 4 or 8 weights."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from hwqat.errors import UserError
from hwqat.grids.codebook import CodebookGrid
from hwqat.grids.grid import divide
from hwqat.grids.k_quants import BLOCK, GREATEST_FP16, LEAST_FP16, Multiples, TwoLevels
from hwqat.grids.residuals import Levels, nearest_level
from hwqat.grids.vector_codebook import RUN, VectorCodebook


@dataclass(frozen=True)
class Format:
    block_bytes: int
    signs: Literal["free", "even", "none"]
    factor: float
    """A group's scale is this, times its block's unit, times an odd number."""


FORMATS = {
    "iq1_s": Format(50, "none", 1 / 8),
    "iq1_m": Format(56, "none", 1 / 8),
    "iq2_xxs": Format(66, "even", 1 / 8),
    "iq2_xs": Format(74, "even", 1 / 8),
    "iq2_s": Format(82, "free", 1 / 8),
    "iq3_xxs": Format(98, "even", 1 / 4),
    "iq3_s": Format(110, "free", 1),
}


@dataclass(frozen=True)
class OddMultiples(Multiples):
    """Values that are a unit times `factor` times an odd number, of which `bits` bits hold the half."""

    factor: float = 1

    @property
    def limits(self) -> tuple[int, int]:
        return 1, (2 << self.bits) - 1

    def units_under(self, largest: Tensor) -> Tensor:
        """Return the units, times the factor, under which these values take the greatest multiple."""
        exact = divide(largest, self.extreme * self.factor)
        return exact.clamp_(LEAST_FP16, GREATEST_FP16).half().float() * self.factor

    def of(self, values: Tensor, units: Tensor) -> Tensor:
        """Return the nearest multiples of what `units_under` gave."""
        return (values / (2 * units)).floor_().mul_(2).add_(1).clamp_(*self.limits)

    def split(self, values: Tensor) -> tuple[Tensor, Tensor]:
        blocks = torch.unflatten(values.abs(), 1, (-1, self.count))
        units = self.units_under(largest := blocks.amax(-1, keepdim=True))
        return units, torch.where(blocks == largest, self.extreme, self.of(blocks, units))


class VectorGrid(TwoLevels, CodebookGrid):
    """Its `codes` hold each weight's own value, so only rounding and the file know of the entries."""

    signed_scales = False

    @property
    def codebooks(self) -> tuple[VectorCodebook, ...]:
        """Each group takes all of its entries from one of these."""
        return _codebooks(self.scheme.name)

    @property
    def levels(self) -> Levels:
        return _levels(self.scheme.name)

    @property
    def packed_bits(self) -> int:
        return 4

    @property
    def rounded_together(self) -> int:
        return self._group_size(BLOCK)

    @property
    def multiples(self) -> OddMultiples:
        bits, factor = 3 if self.scheme.weight_bits == 1 else 4, FORMATS[self.scheme.name].factor
        return OddMultiples(BLOCK // self._group_size(BLOCK), bits, signed=False, factor=factor)

    def bits_per_weight(self, width: int) -> float:
        return 8 * FORMATS[self.scheme.name].block_bytes / BLOCK

    def span(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        typical, reaching = self.natural_scales(groups, -1)
        return torch.maximum(1.1 * typical, 0.9 * reaching), None

    def natural_scales(self, groups: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """Return the scales that give the entries the groups' mean square, and that reach all weights."""
        typical = groups.square().mean(dim).sqrt_() / _root_mean_square(self.codebooks[0])
        return typical, groups.abs().amax(dim) / self.reach

    def nearest(self, x: Tensor, zero_points: Tensor | None = None) -> Tensor:
        """Return the codes of (..., group size) weights that have been divided by their scales."""
        first, *others = self.codebooks
        if not others:
            return first.nearest(x.reshape(-1, RUN)).view(x.shape)
        # Rounding each weight alone tells well enough which codebook suits a group, and spares a search.
        errors = [(x - nearest_level(x, one.levels)).square_().sum(-1) for one in self.codebooks]
        chosen, codes = torch.stack(errors).min(0).indices, torch.empty_like(x)
        for number, codebook in enumerate(self.codebooks):
            groups = x[chosen == number]
            codes[chosen == number] = codebook.nearest(groups.view(-1, RUN)).view_as(groups)
        return codes


@cache
def _codebooks(name: str) -> tuple[VectorCodebook, ...]:
    try:
        from gguf import quants
    except ModuleNotFoundError as error:
        raise UserError(f"{name} needs the gguf package: pip install 'hwqat[gguf]'.") from error
    (reader := getattr(quants, name.upper())).init_grid()
    entries, signs = (
        torch.from_numpy(reader.grid.reshape(reader.grid_shape).astype("int8")),
        FORMATS[name].signs,
    )
    if signs != "none":
        return (VectorCodebook(entries, signs),)
    # IQ1 shifts its -1, 0 and 1 up or down by an eighth: IQ1_S for each group, and IQ1_M for each entry.
    shifted = [8 * entries + 1, 8 * entries - 1]
    return tuple(VectorCodebook(one, signs) for one in (shifted if name == "iq1_s" else [torch.cat(shifted)]))


@cache
def _levels(name: str) -> Levels:
    levels = {level for codebook in _codebooks(name) for level in codebook.levels}
    return tuple(sorted(levels | {-level for level in levels}))


@cache
def _root_mean_square(codebook: VectorCodebook) -> float:
    return float(codebook.entries.float().square().mean().sqrt())
