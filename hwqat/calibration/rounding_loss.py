"""What rounding a matrix would cost, from a few of its rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hwqat.calibration.gptq import normalize_weights
from hwqat.grids.grid import Grid

SAMPLED_WEIGHTS = 1 << 15


@dataclass(frozen=True)
class SampledRows:
    """Some rows of a matrix, on the host, drawn in proportion to their likely part in the loss."""

    weight: Tensor
    shares: Tensor
    """How much each then counts."""

    @classmethod
    def of(cls, weight: Tensor, importance: Tensor) -> "SampledRows":
        """Draw rows of the weight, given the `importance` of each."""
        energy = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).cpu().square().clamp(min=1e-30)
        count, running = max(16, SAMPLED_WEIGHTS // weight.shape[1]), (energy * importance).double().cumsum(0)
        drawn = torch.searchsorted(running, (torch.arange(count) + 0.5) / count * running[-1])
        return cls(weight[drawn.to(weight.device)].float().cpu(), float(running[-1]) / count / energy[drawn])

    def times(self, factors: Tensor) -> "SampledRows":
        return SampledRows(self.weight * factors, self.shares)

    def loss(self, grid: Grid, importance: Tensor, signed: bool) -> float:
        """Estimate the matrix's squared errors, each weighted by its row and its column's `importance`."""
        params = grid.search(self.weight, normalize_weights(importance, 0), signed)
        errors = grid.encode(self.weight, params).dequantize(torch.float32) - self.weight
        return float(self.shares @ errors.square() @ importance)
