"""Rounding one layer so that its output, not its weight, stays close: GPTQ, with searched scales."""

import torch
from torch import Tensor

from hwqat.errors import RunError
from hwqat.grids.grid import Grid
from hwqat.grids.tensors import Fit
from hwqat.kernels.device import DeviceContext

DAMPING = 0.02  # of the inputs' mean energy, and more when there are few tokens
DRIFT_SHARE = 0.5  # undoing all of the earlier layers' error would fit the sample
COLUMNS_AT_ONCE = 64


class InputStatistics:
    """Sums over the tokens that a layer sees in the quantized model, x, and in the float one, f."""

    def __init__(self, width: int, context: DeviceContext) -> None:
        self.gram = torch.zeros(width, width, device=context.device)
        """x.T @ x"""
        self.drift = torch.zeros(width, width, device=context.device)
        """(f - x).T @ x"""
        self.tokens = 0
        self._matmul = context.matmul
        self._exact_matmul = context.backend.matmul(torch.float32) or torch.mm

    def add(self, x: Tensor, f: Tensor) -> None:
        """Both are (tokens, in). The few tokens with huge activations keep their weight: attention leans on
        them, and evening them out costs a quarter more KL."""
        self.gram += self._exact_matmul(x.float().T, x.float())
        self.drift += self._matmul((f - x).T, x)
        self.tokens += len(x)


def round_layer(
    weight: Tensor, statistics: InputStatistics | None, grid: Grid, signed: bool, transposed: bool = False
) -> tuple[Tensor, Fit]:
    """Bring `x @ Q.T` close to `f @ weight.T`, for an fp32 (out, in) weight. This undoes earlier errors too.

    Returns each weight as it stood when it was rounded, so in the cell of its code, and the scales.
    With `transposed` the result is (in, out), and its groups run along that. `signed`: scales may be < 0.
    """
    device, width = weight.device, weight.shape[1]
    if statistics is None:
        stored = weight.T.contiguous() if transposed else weight
        return stored, grid.search(stored, torch.ones_like(stored[0]), signed)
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
        fit = grid.search(target.T.contiguous(), torch.ones_like(target[:, 0]), signed)
    else:
        fit = grid.search(target, upper.diagonal().square()[order.argsort()].to(device), signed)
    order = order.to(device)

    def by_column(part: Tensor) -> Tensor:
        each = part.repeat_interleave((len(weight) if transposed else width) // part.shape[1], dim=1)
        return (each if transposed else each.T)[order]

    feed = (upper / upper.diagonal()).T.contiguous().to(device)
    columns = _compensate(target.T[order], feed, fit.map(by_column), grid)[order.argsort()]
    return columns if transposed else columns.T.contiguous(), fit


def _compensate(target: Tensor, feed: Tensor, fit: Fit, grid: Grid) -> Tensor:
    """All are (in, out) in the order of rounding, but `feed`, which is (in, in) and lower triangular."""
    scales, zero_points = fit.scales, fit.zero_points
    moved, errors, inverses = target.clone(), torch.empty_like(target), scales.reciprocal()
    for start in range(0, len(target), COLUMNS_AT_ONCE):
        end = min(start + COLUMNS_AT_ONCE, len(target))
        moved[start:end] += feed[start:end, :start] @ errors[:start]
        for j in range(start, end):
            column = moved[j].addmv_(errors[start:j].T, feed[j, start:j]) if j > start else moved[j]
            zero = None if zero_points is None else zero_points[j]
            codes = grid.nearest(column * inverses[j], zero)
            torch.addcmul(
                target[j], codes if zero is None else codes - zero, scales[j], value=-1, out=errors[j]
            )
    return moved
