"""Codebooks whose entries stand for 4 or 8 weights, and finding the nearest entry."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import torch
from torch import Tensor

from hwqat.grids.residuals import nearest_places

RUN = 8  # weights that are rounded together
SCORES_IN_CACHE, SCORES_A_LAUNCH = 1 << 19, 1 << 26
SHELF = 32  # entries. Finding a least value is far quicker than finding its place, so that takes two steps.


@dataclass(frozen=True, eq=False)
class VectorCodebook:
    """The values that a run of 8 weights can take, in units of their scale. It is hashed by identity."""

    entries: Tensor
    """(count, 4 or 8), int8 and on the host. 32 divides the count."""
    signs: Literal["free", "even", "none"]
    """Whether each weight has a sign of its own, and if each run must then have an even number of minuses."""

    @cached_property
    def levels(self) -> tuple[int, ...]:
        """The numbers that occur in the entries, in rising order."""
        return tuple(self.entries.unique().tolist())

    def round(self, runs: Tensor, importance: Tensor) -> Tensor:
        """Return the codes of least weighted squared error for (batch, count, 8) runs, in fp32.

        `importance` is (batch, 8). A run with an odd number of minuses, where that is not allowed, first
        changes the sign whose weight times importance is least.
        """
        signs, entries = self.signs_of(runs, importance.unsqueeze(1)), _on_device(self, runs.device)[0]
        size = entries.shape[1]
        shares = importance.view(-1, 1, size)
        parts = (runs * signs).unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1)
        found = _least_scores(parts * shares, (shares * entries.square()).sum(-1), entries)
        return torch.unflatten(_rows(entries, found), 0, (len(runs), -1)).transpose(1, 2).flatten(2) * signs

    def nearest(self, runs: Tensor) -> Tensor:
        """Return what `round` gives for (count, 8) runs with equal importance, alike on every device.

        Most runs of a calibrated weight are next to an entry, and need no search.
        """
        signs, entries = self.signs_of(runs), _on_device(self, runs.device)[0]
        parts = (runs * signs).view(-1, entries.shape[1]).nan_to_num_().clamp_(-127, 127)
        found = self.numbers(parts)
        if len(missed := (found < 0).nonzero().squeeze(1)):
            coarse = parts[missed].mul_(16).round_().div_(16)  # whose products are exact, even in TF32
            found[missed] = _least_scores(coarse[None], entries.square().sum(-1)[None], entries)[0].int()
        return _rows(entries, found).view_as(runs).mul_(signs)

    def numbers(self, parts: Tensor) -> Tensor:
        """Return the number of the entry that has the nearest levels to each row of `parts`, or else -1."""
        _, by_halves, powers, by_ranks = _on_device(self, parts.device)
        halves = (2 * parts).ceil_().int().add_(256)  # every border between two levels is a half
        keys = _rows(by_halves, halves).mul_(powers).sum(-1, dtype=torch.int32)
        return _rows(by_ranks, keys)

    def signs_of(self, runs: Tensor, importance: Tensor | float = 1.0) -> Tensor:
        """Return the sign that each weight of (..., 8) runs gets, as 1 or -1."""
        if self.signs == "none":
            return runs.new_ones(())
        signs = (runs < 0).to(runs.dtype).mul_(-2).add_(1)
        if self.signs == "even":
            weakest = runs.abs().mul_(importance).min(-1, keepdim=True).indices
            signs.scatter_(-1, weakest, signs.gather(-1, weakest) * signs.prod(-1, keepdim=True))
        return signs


def _least_scores(pulls: Tensor, norms: Tensor, entries: Tensor) -> Tensor:
    """Return the entry of least `norm - 2 * pull @ entry`, for (batch, count, size) and (batch, entries)."""
    at_once = (SCORES_IN_CACHE if pulls.is_cpu else SCORES_A_LAUNCH) // len(entries)
    batch, found = max(1, at_once // pulls.shape[1]), []
    for some, own in zip(pulls.split(batch), norms.unsqueeze(1).split(batch), strict=True):
        columns, right = [], entries.T.expand(len(some), -1, -1)
        for part in some.split(at_once, 1):
            scores = part.new_empty(*part.shape[:2], len(entries))  # with `out`, autocast leaves it alone
            shelves = torch.baddbmm(own, part, right, alpha=-2, out=scores).unflatten(2, (-1, SHELF))
            shelf = shelves.amin(3).min(2).indices
            place = shelves.gather(2, shelf[..., None, None].expand(-1, -1, 1, SHELF)).min(3).indices
            columns.append(place.squeeze(2).add_(shelf, alpha=SHELF))
        found.append(torch.cat(columns, 1))
    return torch.cat(found)


def _rows(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.flatten()).view(*places.shape, *table.shape[1:])


@cache
def _on_device(codebook: VectorCodebook, device: torch.device) -> tuple[Tensor, ...]:
    """Return the entries in fp32, and the tables by which `numbers` finds them."""
    with torch.device("cpu"), torch.inference_mode(False):
        entries, levels = codebook.entries.float(), codebook.levels
        by_halves = nearest_places(torch.arange(-256, 257) / 2, levels).int()
        powers = len(levels) ** torch.arange(entries.shape[1], dtype=torch.int32)
        by_ranks = torch.full((len(levels) ** entries.shape[1],), -1, dtype=torch.int32)
        by_ranks[(nearest_places(entries, levels) * powers).sum(1)] = torch.arange(len(entries)).int()
        return tuple(x.to(device) for x in (entries, by_halves, powers, by_ranks))
