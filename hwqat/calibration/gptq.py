"""Rounding one layer so that its output, not its weight, stays close: GPTQ, with searched scales."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Self

import torch
from torch import Tensor

from hwqat.calibration.sensitivity import NOT_FINITE
from hwqat.errors import RunError
from hwqat.grids.grid import Grid
from hwqat.grids.tensors import QuantParams
from hwqat.kernels.device import HOST, DeviceContext

DAMPING = 0.002  # of the inputs' mean energy
SHRINKAGE = 0.3  # of each input's own energy, times the sample's noise: the root of width / tokens
DRIFT_SHARE = 0.75  # undoing all of the earlier layers' error would fit the sample
INPUTS_AT_ONCE = 64
SEARCHED_AT_ONCE = 8
LEAST_BAND, MOST_BANDS = 192, 8


class InputStatistics:
    """Weighted sums over the tokens that a layer sees in the quantized model, x, and in the float one, f."""

    def __init__(self, width: int, context: DeviceContext, prior_tokens: int = 0) -> None:
        """`prior_tokens` more tokens are imagined, whose inputs are uncorrelated and of one size."""
        self._prior_tokens = prior_tokens
        self._gram = torch.zeros(width, width, device=context.device)
        # Summed in bands of rows, half the symmetric sum is spared, and no second matrix is made.
        size = max(LEAST_BAND, ceil(width / MOST_BANDS))
        self._bands = [slice(start, start + size) for start in range(0, width, size)]
        self.drift: Tensor | None = None
        """(f - x).T @ x"""
        self.tokens = 0
        self.solver = context.device if context.backend.capabilities.cholesky else HOST
        """Where they are factorised."""
        self._matmul = context.matmul
        self._exact_matmul = context.backend.matmul(torch.float32) or torch.mm

    @classmethod
    def of(cls, inputs: Iterable[Tensor], weights: Sequence[Tensor], context: DeviceContext) -> Self:
        statistics = None
        for x, own in zip(inputs, weights, strict=True):
            (statistics := statistics or cls(x.shape[1], context)).add(x, weights=own)
        assert statistics is not None
        return statistics

    def add(self, x: Tensor, f: Tensor | None = None, weights: Tensor | None = None) -> None:
        """Add a batch. x and f are (tokens, in), and `weights` say how much an error counts at each token."""
        weighted = x.float() if weights is None else x.float() * weights.to(x.device).unsqueeze(1)
        for band in self._bands:
            self._gram[band, : band.stop] += self._exact_matmul(
                x[:, band].float().T, weighted[:, : band.stop]
            )
        if f is not None:
            self.drift, weighted = (
                torch.zeros_like(self._gram) if self.drift is None else self.drift,
                weighted.to(x.dtype),
            )
            for band in self._bands:
                self.drift[band] += self._matmul((f[:, band] - x[:, band]).T, weighted)
        self.tokens += len(x)

    @property
    def gram(self) -> Tensor:
        """x.T @ x"""
        for band in self._bands[1:]:
            self._gram[: band.start, band] = self._gram[band, : band.start].T.clone()
        return self._gram

    @property
    def shrinkage(self) -> float:
        return float(SHRINKAGE * (len(self._gram) / self.tokens) ** 0.5)

    @property
    def damping(self) -> float:
        return DAMPING + self._prior_tokens / self.tokens

    def factor(self) -> "Factor":
        return Factor.of(self.gram.to(self.solver), self.damping, self.shrinkage)


@dataclass(frozen=True)
class Factor:
    """A damped Gram matrix's Cholesky factor, on that matrix's device."""

    backwards: Tensor
    """The inputs from the least important to the most. They are rounded in the opposite order."""
    lower: Tensor
    """Of the matrix in that order."""

    @classmethod
    def of(cls, gram: Tensor, damping: float, shrinkage: float = 0.0) -> "Factor":
        diagonal = gram.diagonal()
        diagonal = diagonal + (shrinkage * diagonal + damping * diagonal.mean() + 1e-12)
        backwards = diagonal.argsort(stable=True)
        ordered = gram[backwards.unsqueeze(1), backwards]
        ordered.diagonal().copy_(diagonal[backwards])
        # LAPACK goes by columns, so given the transpose as its output too, it works in place.
        lower, failed = ordered.T, torch.empty((), dtype=torch.int32, device=gram.device)
        torch.linalg.cholesky_ex(lower, out=(lower, failed))
        if failed:
            raise RunError(NOT_FINITE)
        return cls(backwards, lower)

    @property
    def order(self) -> Tensor:
        return self.backwards.flip(0)

    @property
    def importance(self) -> Tensor:
        """What a squared rounding error costs at each input, once the later ones have made up for it."""
        return self.lower.diagonal().square()[self.backwards.argsort()].to(HOST)

    def solve(self, right: Tensor) -> Tensor:
        """Return right @ inverse(gram)."""
        solved: Tensor = right.to(self.lower.device)[:, self.backwards]
        # cholesky_solve would copy the factor.
        solved = torch.linalg.solve_triangular(self.lower.T, solved, upper=True, left=False)
        solved = torch.linalg.solve_triangular(self.lower, solved, upper=False, left=False)
        return solved[:, self.backwards.argsort()].to(right.device)


def round_layer(
    weight: Tensor,
    statistics: InputStatistics | None,
    grid: Grid,
    signed: bool,
    groups_outputs: bool = False,
    outputs: Tensor | None = None,
) -> tuple[Tensor, QuantParams]:
    """Bring `x @ Q.T` close to `f @ weight.T`, for an fp32 (out, in) weight. This undoes earlier errors too.

    Returns each weight as it stood when it was rounded, which gives its code, and the scales.
    With `groups_outputs` the result is (in, out), and its groups run along that, where `outputs` say how much
    each counts. `signed`: scales may be < 0.
    """
    if statistics is None:
        stored = weight.T.contiguous() if groups_outputs else weight
        return stored, grid.search(stored, torch.ones_like(stored[0]), signed)
    # The (in, in) matrices are the peak of a run's memory, so at most two are alive at once.
    pull = None if statistics.drift is None else weight @ statistics.drift
    gram, damping = statistics.gram.to(statistics.solver), (statistics.damping, statistics.shrinkage)
    del statistics
    factor = Factor.of(gram, *damping)
    del gram
    target = weight if pull is None else factor.solve(pull).mul_(DRIFT_SHARE).add_(weight)
    del pull
    if not groups_outputs:
        return round_rows(target, factor, grid, signed)
    importance = (torch.ones(len(weight)) if outputs is None else normalize_weights(outputs)).to(
        weight.device
    )
    found = []

    def search(_: Tensor, rows: Tensor) -> QuantParams:
        """Search these inputs' own scales, now that the earlier errors have moved their weights."""
        found.append(grid.search(rows, importance, signed))
        return _for_each_weight(found[-1], len(weight))

    moved = _compensate(target.T, factor, grid, search, SEARCHED_AT_ONCE)
    return moved, QuantParams.join(found).rows(factor.order.argsort().to(weight.device))


def round_rows(weight: Tensor, factor: Factor, grid: Grid, signed: bool) -> tuple[Tensor, QuantParams]:
    """Do as `round_layer` for some rows of a weight, which do not depend on the others."""
    params = grid.search(weight, normalize_weights(factor.importance, 0).to(weight.device), signed)
    by_group, size = params.map(lambda part: part.T.contiguous()), weight.shape[1] // params.scales.shape[1]
    moved = _compensate(
        weight.T, factor, grid, lambda inputs, _: by_group.rows(inputs // size), INPUTS_AT_ONCE
    )
    return moved.T.contiguous(), params


def normalize_weights(weights: Tensor, floor: float = 0.1) -> Tensor:
    """Scale weights to a mean of 1, with none under `floor`: what a sample neglects may matter elsewhere."""
    mean = weights.mean()
    return weights / mean * (1 - floor) + floor if mean > 0 else torch.ones_like(weights)


def _for_each_weight(params: QuantParams, width: int) -> QuantParams:
    return params.map(lambda part: part.repeat_interleave(width // part.shape[1], dim=1))


def _compensate(
    target: Tensor,
    factor: Factor,
    grid: Grid,
    params_of: Callable[[Tensor, Tensor], QuantParams],
    at_once: int,
) -> Tensor:
    """Round an (in, out) `target` input by input, and return it as each error moved the later inputs.

    `params_of` gets the numbers of the next inputs, and their rows as they stand.
    """
    # With gram = U @ U.T for an upper triangular U, input j is best moved by the errors of the earlier
    # inputs times U[:j, j] / U[j, j]. This is GPTQ's update, without inverting anything.
    order, feed = factor.order.to(target.device), factor.lower.T.flip(0, 1).contiguous()
    feed, target = feed.div_(feed.diagonal().clone().unsqueeze(1)).to(target.device), target[order]
    moved, errors = target.clone(), torch.empty_like(target)
    for start in range(0, len(target), at_once):
        end = min(start + at_once, len(target))
        moved[start:end] += feed[start:end, :start] @ errors[:start]
        params = params_of(order[start:end], moved[start:end])
        for j, (scales, inverses) in enumerate(
            zip(params.scales, params.scales.reciprocal(), strict=True), start
        ):
            row = moved[j].addmv_(errors[start:j].T, feed[j, start:j]) if j > start else moved[j]
            zero = None if params.zero_points is None else params.zero_points[j - start]
            codes = grid.nearest(row * inverses, zero)
            torch.addcmul(target[j], codes if zero is None else codes - zero, scales, value=-1, out=errors[j])
    return moved[order.argsort()]
