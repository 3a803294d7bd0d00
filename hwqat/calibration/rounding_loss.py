"""What rounding a matrix would cost, from a few of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hwqat.calibration.error_weights import normalize_weights
from hwqat.calibration.gptq import round_alone
from hwqat.grids.grid import Grid
from hwqat.kernels.device import DeviceContext

SAMPLED_WEIGHTS = 1 << 15


@dataclass(frozen=True)
class SampledRows:
    """Some rows of a matrix, on the device, drawn in proportion to their likely part in the loss."""

    weight: Tensor
    shares: Tensor
    """How much each row counts. One that is drawn often is rounded only once."""
    context: DeviceContext

    @classmethod
    def of(cls, weight: Tensor, importance: Tensor, context: DeviceContext) -> "SampledRows":
        """Draw rows of the weight, given the `importance` of each on the host."""
        energy = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).cpu().square().clamp(min=1e-30)
        count, running = max(16, SAMPLED_WEIGHTS // weight.shape[1]), (energy * importance).double().cumsum(0)
        drawn = torch.searchsorted(running, (torch.arange(count) + 0.5) / count * running[-1])
        rows, draws = drawn.unique(return_counts=True)
        shares = draws * (float(running[-1]) / count) / energy[rows]
        sample = weight[rows.to(weight.device)].to(context.device, torch.float32)
        return cls(sample, shares.to(context.device), context)

    @classmethod
    def join(cls, parts: Sequence["SampledRows"]) -> "SampledRows":
        """Return the rows of several matrices of one width, whose losses then add up."""
        if len(parts) == 1:
            return parts[0]
        weight, shares = torch.cat([one.weight for one in parts]), torch.cat([one.shares for one in parts])
        return cls(weight, shares, parts[0].context)

    def losses(self, grid: Grid, importance: Tensor, signed: bool, factors: Tensor | None = None) -> Tensor:
        """Estimate the matrix's squared errors, each weighted by its row and its column's `importance`.

        There is one estimate for each row of `importance`. Each row of any `factors` multiplies the columns.
        """
        weight = self.weight if factors is None else (self.weight * factors.unsqueeze(1)).flatten(0, 1)
        importance = importance.to(weight.device)
        rounded = round_alone(weight, normalize_weights(importance, 0), grid, signed, self.context.solver)
        errors = (grid.encode(*rounded).dequantize(torch.float32) - weight).square_()
        return (self.shares @ errors.view(len(importance), *self.weight.shape) * importance).sum(1)
