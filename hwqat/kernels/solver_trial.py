"""The trials of a backend's `SolverKernels`."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor

from hwqat.backend.hook_results import AddProducts, RoundColumns, RoundVectors
from hwqat.grids.residuals import Levels, ResidualSums, nearest_level, residual_sums
from hwqat.grids.schemes import GRIDS
from hwqat.grids.vector_codebook import RUN, VectorCodebook
from hwqat.kernels.self_check import Mismatch, Trial

PRODUCT_TOLERANCE = 0.04  # of the two columns' lengths multiplied, which rounding to 8 bits keeps
WITH_OFFSETS = "mlx3"
SCHEMES = "w4a16", WITH_OFFSETS, "iq4_nl", "nvfp4", "fp8"  # one for each kind of table
CANDIDATES = 3
CODEBOOKS = (8, (8, 25, 43), "even"), (4, range(1, 16, 2), "free"), (8, (-9, -7, -1, 1, 7, 9), "none")


@dataclass(frozen=True)
class SolverTrial(Trial):
    matrices: int = 2
    outputs: int = 37
    groups: int = 3
    group_size: int = 16
    columns: int = 24
    tokens: int = 70

    def _on_device(self, *tensors: Tensor | None) -> list[Any]:
        return [None if x is None else x.to(self.device, copy=True) for x in tensors]

    def _try_add_products(self, kernel: AddProducts) -> None:
        random, width = torch.Generator().manual_seed(0), self.groups * self.group_size
        weights = 4 * torch.rand(self.tokens, generator=random).square()
        for dtype, is_gram in product(dict.fromkeys((torch.float32, self.dtype)), (True, False)):
            a, b = (
                (torch.randn(self.tokens, count, generator=random) * torch.logspace(-3, 3, count)).to(dtype)
                for count in (self.outputs, width)
            )
            left, right = (x * weights.sqrt().unsqueeze(1) for x in (b if is_gram else a, b))
            sizes = torch.outer(left.norm(dim=0), right.norm(dim=0))
            sums, *given = self._on_device(sizes, a, b, weights)
            kernel(sums, None if is_gram else given[0], *given[1:])
            expected = sizes + left.T @ right
            found, expected = (x.tril() if is_gram else x for x in (sums, expected))
            self._expect(found, expected, PRODUCT_TOLERANCE * sizes, torch.float32)
            self._expect_unchanged(given, (a, b, weights))

    def _try_residual_sums(self, kernel: ResidualSums) -> None:
        random, shape = torch.Generator().manual_seed(0), (self.matrices * self.outputs, self.groups)
        importance = torch.rand(self.matrices, self.groups, self.group_size, generator=random)
        for name, fit in product(SCHEMES, (False, True)):
            levels = GRIDS[name].levels
            scales, zeros = self._candidates(name, random, CANDIDATES, *shape)
            # Odd multiples of a sixteenth, times a power of two, are exact and never near a tie.
            groups = (8 * _spread(levels, random, *shape, self.group_size)).round().add_(0.5).div_(8)
            expected = residual_sums(groups, importance, scales, zeros, levels, fit)
            given = self._on_device(groups, importance, scales, zeros)
            found = kernel(given[0], given[1], given[2], given[3], levels, fit)
            typical = expected.abs().amax((1, 2, 3), keepdim=True)
            self._expect(found, expected, 1e-4 * expected.abs() + 1e-5 * typical, torch.float32)
            self._expect_unchanged(given[:3], (groups, importance, scales))

    def _try_round_columns(self, kernel: RoundColumns) -> None:
        """Check each input given the errors before it, since one flipped code changes all that follow."""
        random, shape = torch.Generator().manual_seed(0), (self.matrices, self.columns, self.outputs)
        feed = torch.randn(self.matrices, self.columns, self.columns, generator=random) / self.columns
        for name in SCHEMES:
            levels = GRIDS[name].levels
            scales, zeros = self._candidates(name, random, *shape)
            scales *= 1 + torch.rand(shape, generator=random)
            target = _spread(levels, random, *shape) * scales
            start = target + torch.randn(shape, generator=random)
            given = self._on_device(target, start, feed, scales, zeros)
            errors = kernel(given[0], given[1], given[2], given[3], given[4], levels)
            bound = 1e-5 * target.abs().max()
            self._expect(given[1], start + feed.tril(-1) @ errors.cpu(), bound, torch.float32)
            shift = 0 if zeros is None else zeros
            values = (nearest_level(given[1].cpu() * scales.reciprocal() + shift, levels) - shift) * scales
            self._expect(errors, target - values, bound, torch.float32)
            self._expect_unchanged([given[0], *given[2:4]], (target, feed, scales))

    def _try_round_vectors(self, kernel: RoundVectors) -> None:
        """Check each run given the codes before it, and by its loss, since two entries may be as near."""
        random, size = torch.Generator().manual_seed(0), 32 if self.groups % 2 else 16
        importance = torch.rand(self.matrices, size, generator=random).square() + 0.01
        runs = torch.arange(size) // RUN
        feed = torch.randn(self.matrices, size, size, generator=random) / size
        for number, codebook in enumerate(_codebooks()):
            groups = (
                torch.randn(self.matrices, size, self.outputs, generator=random) * max(codebook.levels) / 2
            )
            given = self._on_device(groups, importance, feed if number < 2 else None)
            codes, losses = kernel(given[0], given[1], given[2], codebook)
            self._expect(codes, groups, torch.tensor(torch.inf), torch.float32)
            moved = groups + (number < 2) * (feed * (runs[:, None] > runs)) @ (groups - codes.cpu())
            x, found = (one.view(-1, RUN, self.outputs).mT.contiguous() for one in (moved, codes.cpu()))
            if not torch.equal(codebook.nearest(found.flatten(0, 1)), found.flatten(0, 1)):
                raise Mismatch("its codes are not in the codebook")
            shares = importance.view(-1, RUN)
            own, least = (
                ((x - one).square() * shares[:, None]).sum(2) for one in (found, codebook.round(x, shares))
            )
            self._expect(own.to(self.device), least, 1e-3 * least, None)
            total = own.view(self.matrices, -1, self.outputs).sum(1)
            self._expect(losses, total, 1e-3 * total, torch.float32)
            self._expect_unchanged(given[:2], (groups, importance))

    def _candidates(self, name: str, random: torch.Generator, *shape: int) -> tuple[Tensor, Tensor | None]:
        """Return scales that are powers of two of either sign, and zeros if the scheme has offsets."""
        scales = torch.tensor([0.5, 1, 2, -1])[torch.randint(4, shape, generator=random)]
        zeros = torch.randint(-4, 8, shape, generator=random) / 2
        return scales, zeros if name == WITH_OFFSETS else None


@cache
def _codebooks() -> list[VectorCodebook]:
    """Return a small codebook of each kind. llama.cpp's own would need the gguf package."""
    random, found = torch.Generator().manual_seed(0), []
    for size, levels, signs in CODEBOOKS:
        drawn = torch.tensor(levels, dtype=torch.int8)[
            torch.randint(len(levels), (128, size), generator=random)
        ]
        distinct = drawn.unique(dim=0)
        found.append(
            VectorCodebook(distinct[torch.randperm(len(distinct), generator=random)[:96]], cast(Any, signs))
        )
    return found


def _spread(levels: Levels, random: torch.Generator, *shape: int) -> Tensor:
    """Return values around every level, and some beyond the ends."""
    chosen = torch.tensor(levels, dtype=torch.float32)[torch.randint(len(levels), shape, generator=random)]
    return chosen * (1 + 0.2 * torch.randn(shape, generator=random)) + torch.randn(shape, generator=random)
