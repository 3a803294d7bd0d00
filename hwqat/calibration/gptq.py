"""Rounding one layer so that its output, not its weight, stays close: GPTQ, with searched scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hwqat.errors import RunError
from hwqat.grids import reference
from hwqat.grids.schemes import Scheme
from hwqat.kernels.device import Plan

DAMPING = 0.02  # of the inputs' mean energy, and more when there are few tokens
DRIFT_SHARE = 0.5  # undoing all of the earlier layers' error would fit the sample
COLUMNS_AT_ONCE = 64
GROUPS_AT_ONCE = 8192  # which the search keeps in cache


@dataclass(frozen=True)
class Rounding:
    weight: Tensor
    """Each weight as it stood when it was rounded, so it lies in the cell of its code."""
    scales: Tensor
    zero_points: Tensor | None


class InputStatistics:
    """Sums over the tokens that a layer sees in the quantized model, x, and in the float one, f."""

    def __init__(self, width: int, plan: Plan) -> None:
        self.gram = torch.zeros(width, width, device=plan.device)
        """x.T @ x"""
        self.drift = torch.zeros(width, width, device=plan.device)
        """(f - x).T @ x"""
        self.tokens = 0
        self._matmul = plan.matmul
        self._exact_matmul = plan.backend.matmul(torch.float32) or torch.mm

    def add(self, x: Tensor, f: Tensor) -> None:
        """Both are (tokens, in). The few tokens with huge activations keep their weight: attention leans on
        them, and evening them out costs a quarter more KL."""
        self.gram += self._exact_matmul(x.float().T, x.float())
        self.drift += self._matmul((f - x).T, x)
        self.tokens += len(x)


def round_layer(
    weight: Tensor, statistics: InputStatistics | None, scheme: Scheme, signed: bool, transposed: bool = False
) -> Rounding:
    """Bring `x @ Q.T` close to `f @ weight.T`, for an fp32 (out, in) weight. This undoes earlier errors too.

    With `transposed` the result is (in, out), and its groups run along that. `signed`: scales may be < 0.
    """
    device, width = weight.device, weight.shape[1]
    if statistics is None:
        stored = weight.T.contiguous() if transposed else weight
        return Rounding(stored, *search_grid(stored, torch.ones_like(stored[0]), scheme, signed))
    gram = statistics.gram.to("cpu", copy=True)  # not every device can factorise
    damping = max(DAMPING, 5 * DAMPING * width / statistics.tokens)
    gram.diagonal().add_(damping * gram.diagonal().mean() + 1e-12)
    backwards = gram.diagonal().argsort(stable=True)
    order = backwards.flip(0)  # the inputs that matter most are rounded first
    # With gram = U @ U.T for an upper triangular U, column j is best moved by the errors of the earlier
    # columns times U[:j, j] / U[j, j]. This is GPTQ's update, without inverting anything.
    lower, failed = torch.linalg.cholesky_ex(gram[backwards][:, backwards])
    if failed:
        raise RunError("Calibration met activations that are not finite. Try dtype=fp32, or quant.init=rtn.")
    upper = lower.flip(0, 1)
    pull = torch.cholesky_solve((weight @ statistics.drift).cpu()[:, backwards].T, lower).T
    target = weight + DRIFT_SHARE * pull[:, backwards.argsort()].to(device)

    if transposed:
        grid = search_grid(target.T.contiguous(), torch.ones_like(target[:, 0]), scheme, signed)
    else:
        grid = search_grid(target, upper.diagonal().square()[order.argsort()].to(device), scheme, signed)
    order = order.to(device)

    def by_column(part: Tensor) -> Tensor:
        each = part.repeat_interleave((len(weight) if transposed else width) // part.shape[1], dim=1)
        return (each if transposed else each.T)[order]

    feed = (upper / upper.diagonal()).T.contiguous().to(device)
    zero_points = None if grid[1] is None else by_column(grid[1])
    columns = _compensate(target.T[order], feed, by_column(grid[0]), zero_points, scheme)[order.argsort()]
    return Rounding(columns if transposed else columns.T.contiguous(), *grid)


def _compensate(
    target: Tensor, feed: Tensor, scales: Tensor, zero_points: Tensor | None, scheme: Scheme
) -> Tensor:
    """All are (in, out) in the order of rounding, but `feed`, which is (in, in) and lower triangular."""
    moved, errors, inverses = target.clone(), torch.empty_like(target), scales.reciprocal()
    for start in range(0, len(target), COLUMNS_AT_ONCE):
        end = min(start + COLUMNS_AT_ONCE, len(target))
        moved[start:end] += feed[start:end, :start] @ errors[:start]
        for j in range(start, end):
            column = moved[j].addmv_(errors[start:j].T, feed[j, start:j]) if j > start else moved[j]
            zero = None if zero_points is None else zero_points[j]
            codes = reference.nearest_codes(column * inverses[j], scheme, zero)
            torch.addcmul(
                target[j], codes if zero is None else codes - zero, scales[j], value=-1, out=errors[j]
            )
    return moved


def search_grid(
    weight: Tensor, importance: Tensor, scheme: Scheme, signed: bool
) -> tuple[Tensor, Tensor | None]:
    """For each group, the scale with the least squared error, each input weighted by its `importance`."""
    groups = weight.unflatten(1, (-1, scheme.group_size or weight.shape[1]))
    rows = max(1, GROUPS_AT_ONCE * 32 // weight.shape[1])
    found = [_search(part, importance.view(groups.shape[1:]), scheme, signed) for part in groups.split(rows)]
    scales, zero_points = (torch.cat(parts) for parts in zip(*found, strict=True))
    return scales, None if scheme.symmetric else zero_points


def _search(groups: Tensor, importance: Tensor, scheme: Scheme, signed: bool) -> tuple[Tensor, Tensor]:
    spanning, zero_points = reference.range_grid(groups, scheme)
    if scheme.symmetric and scheme.codes == "int":
        # There is one more negative code than positive. A signed scale gives it to the extreme weight.
        extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)).squeeze(-1)
        spanning = (extreme if signed else -extreme.abs()) / reference.code_range(scheme)[0]
    zero = None if zero_points is None else zero_points.unsqueeze(-1)
    best, least = spanning, torch.full_like(spanning, torch.inf)
    for factor in _factors(scheme):
        scales = reference.storable_scales(spanning * factor, scheme)
        x = groups * scales.reciprocal().unsqueeze(-1)
        codes = reference.nearest_codes(x, scheme, zero)
        error = (
            x.sub_(codes if zero is None else codes - zero).square_().mul_(importance).sum(-1)
            * scales.square()
        )
        best, least = torch.where(error < least, scales, best), torch.minimum(error, least)
    return best, best if zero_points is None else zero_points


def _factors(scheme: Scheme) -> list[float]:
    """Of the scale that spans a group. The fewer the codes, the more clipping pays."""
    if scheme.scales == "e8m0":
        return [0.5, 1, 2]
    if scheme.weight_bits == 8:
        return [1.0, 1.01]
    low, high = (
        (0.85, 1.55)
        if scheme.codes == "float"
        else {4: (0.84, 1.16), 3: (0.7, 1.25), 2: (0.5, 1.2)}[scheme.weight_bits]
    )
    return torch.linspace(low, high, 17).tolist()
