"""How fast the device does each kind of a run's work, from a short probe of the kernels that will do it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hwqat.calibration.factor import Factor
from hwqat.calibration.gptq import round_rows
from hwqat.grids.grid import Grid
from hwqat.kernels.device import DeviceContext

LEAST_SECONDS, MOST_SIDE = 0.01, 4096

Probe = Callable[[Tensor], Callable[[], object]]
"""Takes a square fp32 matrix on the device, and returns the work to time on it."""


@dataclass(frozen=True)
class Speeds:
    """The seconds that one unit of each kind of work takes."""

    context: DeviceContext

    def product(self) -> float:
        """Time a multiply-add in the run's dtype."""
        return self._seconds(
            lambda x: partial(self.context.matmul, own := x.to(self.context.dtype), own.T), 3
        )

    def int8_product(self) -> float:
        """Time a multiply-add that only steers a choice."""
        if not (pack := self.context.kernels.int8_linear):
            return self.product()
        return self._seconds(lambda x: partial(pack(own := x.to(self.context.dtype)), own), 3)

    def value(self) -> float:
        """Time a value's pass through memory, as in a norm or a sum."""
        return self._seconds(lambda x: partial(torch.add, x, x), 2)

    def statistic(self) -> float:
        """Time a multiply-add of calibration's sums."""
        kernel, dtype = self.context.solver.add_products, self.context.dtype
        return self._seconds(lambda x: partial(kernel, x.clone(), own := x.to(dtype), own, x[0].abs()), 3)

    def factoring(self) -> float:
        """Time a multiply-add of the triangular solves and the Cholesky factor."""
        device = self.context.factorizing_device
        return 2 * self._seconds(
            lambda x: partial(torch.linalg.solve_triangular, _identity(x, device), x.to(device), upper=True),
            3,
        )

    def rounding(self, grid: Grid) -> float:
        """Time a weight's scale search and its part of the column loop."""

        def probe(x: Tensor) -> Callable[[], object]:
            factor = Factor.of(
                _identity(x, self.context.factorizing_device)[None], 0, x.device, grid.rounded_together
            )
            return partial(round_rows, x[None], factor, grid, True, self.context.solver)

        return self._seconds(probe, 2, grid.block_size)

    def _seconds(self, probe: Probe, power: int, multiple: int = 1) -> float:
        """Return the seconds for each of `side ** power` units. The side doubles until it can be timed."""
        side, random = multiple * max(1, 256 // multiple), torch.Generator().manual_seed(0)
        while True:
            work, times = probe(torch.rand(side, side, generator=random).to(self.context.device)), []
            for _ in range(3):
                started = time.perf_counter()
                work()
                self.context.backend.synchronize()
                times.append(time.perf_counter() - started)
            if min(times) >= LEAST_SECONDS or 2 * side > MOST_SIDE:
                return float(min(times) / side**power)
            side *= 2


def _identity(like: Tensor, device: torch.device) -> Tensor:
    return torch.eye(len(like)).to(device)
