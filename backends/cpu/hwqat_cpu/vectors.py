"""The kernel of `vectors.c`."""

from functools import cache

import torch
from torch import Tensor

from hwqat.plugin import VectorCodebook
from hwqat_cpu.library import Library, require
from hwqat_cpu.solver import require_fp32

SIGNS = "free", "even", "none"


def round_vectors(
    library: Library, groups: Tensor, importance: Tensor, feed: Tensor | None, codebook: VectorCodebook
) -> tuple[Tensor, Tensor]:
    batch, size, count = groups.shape
    require(size in (8, 16, 24, 32), "up to four runs of 8 in a group")
    require_fp32(groups.shape, groups)
    require_fp32((batch, size), importance)
    require_fp32((batch, size, size), feed)
    codes, losses = torch.empty_like(groups), groups.new_empty(batch, count)
    library.call("round_vectors", groups, importance, feed, codes, losses, *groups.shape, *_halves(codebook))
    return codes, losses


@cache
def _halves(codebook: VectorCodebook) -> tuple[Tensor | int, ...]:
    """Return the fields of the C's `codebook`."""
    half = codebook.entries.shape[1] // 2
    levels, ranks = codebook.entries.unique(return_inverse=True)
    patterns, numbers = ranks.view(-1, half).unique(dim=0, return_inverse=True)
    require(half in (2, 4) and len(levels) <= 16 and len(patterns) <= 256, "few patterns of 2 or 4 levels")
    firsts, endings = numbers.view(-1, 2).T
    seconds, starts = list[int](), [0]
    for pattern in range(len(patterns)):
        own = endings[firsts == pattern].tolist()
        seconds += own + own[:1] * (-len(own) % 4)
        starts.append(len(seconds))
    lists = torch.tensor(seconds, dtype=torch.uint8, device="cpu"), torch.tensor(starts, device="cpu").int()
    sizes = len(levels), len(patterns), half, SIGNS.index(codebook.signs)
    return levels.float(), patterns.to(torch.uint8).contiguous(), *lists, *sizes
