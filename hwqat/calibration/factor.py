"""Cholesky factors of damped Gram matrices, which say in what order and at what cost inputs are rounded."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hwqat.calibration.sensitivity import NOT_FINITE
from hwqat.errors import RunError


@dataclass(frozen=True)
class Factor:
    """For a batch of matrices, each tensor's first dimension."""

    backwards: Tensor
    """The inputs from the least important to the most. They are rounded in the opposite order."""
    lower: Tensor
    """Of the matrix in that order."""
    device: torch.device
    """Where the weights are. The two tensors are on the host if that device cannot factorize."""

    @classmethod
    def of(cls, gram: Tensor, damping: Tensor | float, device: torch.device, together: int = 1) -> "Factor":
        """Factorize (matrices, in, in) `gram`, given as its lower triangle. Its memory is used up.

        `damping` is first added to the diagonal. Each `together` neighbouring inputs stay so in the order.
        """
        diagonal = gram.diagonal(dim1=1, dim2=2) + damping + 1e-12
        groups = diagonal.unflatten(1, (-1, together)).amax(2).argsort(dim=1, stable=True).unsqueeze(2)
        backwards = (together * groups + torch.arange(together - 1, -1, -1, device=gram.device)).flatten(1)
        diagonal = diagonal.gather(1, backwards)
        ordered = gram.gather(1, backwards.unsqueeze(2).expand_as(gram))
        torch.gather(ordered, 2, backwards.unsqueeze(1).expand_as(gram), out=gram)
        torch.add(gram, gram.mT, out=ordered).diagonal(dim1=1, dim2=2).copy_(diagonal)
        # LAPACK goes by columns, so given the transpose as its output too, it works in place.
        lower, failed = ordered.mT, torch.zeros(len(gram), dtype=torch.int32, device=gram.device)
        torch.linalg.cholesky_ex(lower, out=(lower, failed))
        if failed.any():
            raise RunError(NOT_FINITE)
        return cls(backwards, lower, device)

    @cached_property
    def order(self) -> Tensor:
        return self.backwards.flip(1).to(self.device)

    @cached_property
    def importance(self) -> Tensor:
        """What a squared rounding error costs at each input, once the later ones have made up for it."""
        costs = self.lower.diagonal(dim1=1, dim2=2).square()
        return costs.gather(1, self.backwards.argsort(1)).to(self.device)

    @cached_property
    def feed(self) -> Tensor:
        """How much of each earlier input's error moves a later input, as (matrices, later, earlier).

        With gram = U @ U.T for an upper triangular U, input j is best moved by the errors of the earlier
        inputs times U[:j, j] / U[j, j]. This is GPTQ's update, without inverting anything.
        """
        feed = self.lower.mT.flip(1, 2).contiguous()
        return feed.div_(feed.diagonal(dim1=1, dim2=2).clone().unsqueeze(2)).to(self.device)

    def feeds_within(self, size: int) -> list[Tensor]:
        """Return the contiguous `feed` among each `size` inputs in turn. The last may be fewer."""
        whole = self.feed.shape[1] // size * size
        squares = _diagonal_blocks(self.feed[:, :whole, :whole], size) if whole else self.feed[:, :0]
        rest = [self.feed[:, whole:, whole:].contiguous()] if whole < self.feed.shape[1] else []
        return [*squares.transpose(0, 1).contiguous(), *rest]

    def by_groups(self, size: int, run: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return what replaces `feed` and `importance` if inputs are rounded in runs, group by group.

        That is the feed between groups, the (matrices, groups, size, size) feed between the runs inside each,
        and the (matrices, groups, size) importance. All are in the order of rounding.
        """
        root = self.lower.mT.flip(1, 2).contiguous()
        within = _diagonal_blocks(root, size)
        importance = _diagonal_blocks(within, run).square().sum(-2).flatten(2)
        return (
            _cleared(root, size).to(self.device),
            _cleared(within, run).to(self.device),
            importance.to(self.device),
        )

    def solve(self, right: Tensor) -> Tensor:
        """Return right @ inverse(gram)."""
        solved: Tensor = in_order(right.to(self.lower.device), self.backwards)
        # cholesky_solve would copy the factor.
        solved = torch.linalg.solve_triangular(self.lower.mT, solved, upper=True, left=False)
        solved = torch.linalg.solve_triangular(self.lower, solved, upper=False, left=False)
        return in_order(solved, self.backwards.argsort(1)).to(self.device)


def _diagonal_blocks(matrices: Tensor, size: int) -> Tensor:
    """Return a copy of the squares along the diagonal, as (..., squares, size, size)."""
    tiles = torch.unflatten(matrices.unflatten(-1, (-1, size)), -3, (-1, size))
    return tiles.diagonal(dim1=-4, dim2=-2).movedim(-1, -3).clone(memory_format=torch.contiguous_format)


def _cleared(root: Tensor, size: int) -> Tensor:
    """Multiply each `size` rows of lower triangular matrices by their diagonal square's inverse, in place."""
    squares = _diagonal_blocks(root, size).flatten(0, -3)
    identity = torch.eye(size, device=root.device).expand_as(squares)
    inverses, bands = (
        torch.linalg.solve_triangular(squares, identity, upper=False),
        root.view(len(squares), size, -1),
    )
    for inverse, band in zip(inverses.chunk(8), bands.chunk(8), strict=True):
        band.copy_(inverse @ band)
    return root


def in_order(matrices: Tensor, order: Tensor) -> Tensor:
    """Return (matrices, out, in) weights with each one's inputs in its own `order`."""
    return matrices.gather(2, order.unsqueeze(1).expand_as(matrices))
