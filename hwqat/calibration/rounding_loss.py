"""What rounding a matrix would cost, from a few of its rows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hwqat.calibration.gptq import normalize_weights
from hwqat.grids.grid import Grid

SAMPLED_WEIGHTS = 1 << 15


@dataclass(frozen=True)
class SampledRows:
    """Some rows of a matrix, on the host, drawn in proportion to their likely part in the loss."""

    weight: Tensor
    drawn: Tensor
    """Which of those rows each draw took. A row that is drawn often is rounded only once."""
    shares: Tensor
    """How much each draw counts."""

    @classmethod
    def of(cls, weight: Tensor, importance: Tensor) -> "SampledRows":
        """Draw rows of the weight, given the `importance` of each."""
        energy = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).cpu().square().clamp(min=1e-30)
        count, running = max(16, SAMPLED_WEIGHTS // weight.shape[1]), (energy * importance).double().cumsum(0)
        drawn = torch.searchsorted(running, (torch.arange(count) + 0.5) / count * running[-1])
        rows, places = drawn.unique(return_inverse=True)
        return cls(
            weight[rows.to(weight.device)].float().cpu(), places, float(running[-1]) / count / energy[drawn]
        )

    def times(self, factors: Tensor) -> "SampledRows":
        return replace(self, weight=self.weight * factors)

    def loss(self, grid: Grid, importance: Tensor, signed: bool) -> float:
        """Estimate the matrix's squared errors, each weighted by its row and its column's `importance`."""
        params = grid.search(self.weight, normalize_weights(importance, 0), signed)
        errors = grid.encode(self.weight, params).dequantize(torch.float32) - self.weight
        return float(self.shares @ errors.square()[self.drawn] @ importance)
