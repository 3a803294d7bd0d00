"""Taking one option from each list, for the least loss within a size."""

from collections.abc import Sequence
from math import ceil, gcd

import numpy as np

MOST_CELLS = 1 << 16


class Knapsack:
    """Solves for every size at once. It is exact if the sizes have a large common divisor, as they usually
    do. Otherwise each is rounded up by less than a 65,536th of the range, so a result always fits."""

    def __init__(self, sizes: Sequence[Sequence[int]], losses: Sequence[Sequence[float]]) -> None:
        self._least = sum(map(min, sizes))
        extras = [[size - min(own) for size in own] for own in sizes]
        divisor = gcd(*(extra for own in extras for extra in own)) or 1
        self._cell = divisor * max(1, ceil(sum(map(max, extras)) / divisor / MOST_CELLS))
        self._cells = [[-(-extra // self._cell) for extra in own] for own in extras]
        self._losses = np.zeros(1 + sum(map(max, self._cells)))  # the least within so many cells
        self._picks = []
        for cells, own in zip(self._cells, losses, strict=True):
            totals = np.full((len(cells), len(self._losses)), np.inf)
            for total, count, loss in zip(totals, cells, own, strict=True):
                total[count:] = self._losses[: len(total) - count] + loss
            by_size = np.argsort(cells, kind="stable")  # of equal losses, the smaller option wins
            self._picks.append(by_size[totals[by_size].argmin(0)].astype(np.uint8))
            self._losses = totals.min(0)

    def loss(self, size: int) -> float:
        return float(self._losses[self._room(size)])

    def pick(self, size: int) -> list[int]:
        """Return the index of the option to take from each list."""
        room, picked = self._room(size), []
        for cells, picks in zip(reversed(self._cells), reversed(self._picks), strict=True):
            picked.append(int(picks[room]))
            room -= cells[picked[-1]]
        return picked[::-1]

    def _room(self, size: int) -> int:
        assert size >= self._least
        return min((size - self._least) // self._cell, len(self._losses) - 1)
