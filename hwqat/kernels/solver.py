"""Calibration's kernels as a run calls them, and the references that define them."""

from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from hwqat.backend.hook_results import AddProducts, RoundColumns, RoundVectors, SolverKernels
from hwqat.grids.residuals import Levels, ResidualSums, nearest_level, residual_sums
from hwqat.grids.vector_codebook import RUN, VectorCodebook

SOLVER_KERNELS = "add_products", "residual_sums", "round_columns", "round_vectors"
MOST_COLUMNS = 128  # that `round_columns` is given
LEAST_BAND, MOST_BANDS = 192, 8


def add_products(sums: Tensor, a: Tensor | None, b: Tensor, weights: Tensor) -> None:
    """Add `a.T @ diag(weights) @ b` to fp32 `sums`.

    Without `a` it is `b`, and only the lower triangle counts.
    """
    if a is not None:
        weighted = (b * weights.unsqueeze(1)).to(b.dtype)
        if b.dtype == torch.float32:
            sums.addmm_(a.T, weighted)
        else:
            sums += a.T @ weighted
        return
    x = b * weights.sqrt().unsqueeze(1)
    size = max(LEAST_BAND, ceil(len(sums) / MOST_BANDS)) if x.is_cpu else len(sums)
    for start in range(0, len(sums), size):
        sums[start : start + size, : start + size].addmm_(x[:, start : start + size].T, x[:, : start + size])


def round_columns(
    target: Tensor, moved: Tensor, feed: Tensor, scales: Tensor, zeros: Tensor | None, levels: Levels
) -> Tensor:
    """Round the weights of one input after another, and return each one's `target` less its rounded value.

    All are (matrices, inputs, outputs) but `feed`, which is (matrices, inputs, inputs). Before input j is
    rounded, `moved[j]` gains `feed[j, i]` times the error of each input i < j, in place.
    """
    errors, inverses = target.clone(), scales.reciprocal()
    for j in range(target.shape[1]):
        own = slice(j, j + 1)
        if j:
            moved[:, own] += feed[:, own, :j] @ errors[:, :j]
        units = moved[:, own] * inverses[:, own]
        codes = nearest_level(units if zeros is None else units.add_(zeros[:, own]), levels)
        errors[:, own].addcmul_(
            codes if zeros is None else codes.sub_(zeros[:, own]), scales[:, own], value=-1
        )
    return errors


def round_vectors(
    groups: Tensor, importance: Tensor, feed: Tensor | None, codebook: VectorCodebook
) -> tuple[Tensor, Tensor]:
    """Round (batch, size, count) groups, 8 weights at a time. Return the codes, and (batch, count) losses.

    Before a run is rounded, its weight j moves by `feed[j, i]` times `groups[i] - codes[i]`, for each i of
    the earlier runs. A loss is the sum of `importance` times the squared distance from moved weight to code.
    """
    codes, losses = torch.empty_like(groups), torch.zeros_like(groups[:, 0])
    for start in range(0, groups.shape[1], RUN):
        run = slice(start, start + RUN)
        moved, shares = groups[:, run], importance[:, run].contiguous()
        if start and feed is not None:
            moved = moved + feed[:, run, :start] @ (groups[:, :start] - codes[:, :start])
        codes[:, run] = codebook.round(moved.mT.contiguous(), shares).mT
        losses += (moved - codes[:, run]).square_().mul_(shares.unsqueeze(2)).sum(1)
    return codes, losses


@dataclass(frozen=True)
class Solver:
    """A backend's checked `SolverKernels`, with the reference in every gap."""

    add_products: AddProducts = add_products
    residual_sums: ResidualSums = residual_sums
    round_columns: RoundColumns = round_columns
    round_vectors: RoundVectors = round_vectors

    @classmethod
    def of(cls, kernels: SolverKernels) -> "Solver":
        return cls(**{name: kernel for name in SOLVER_KERNELS if (kernel := getattr(kernels, name))})
