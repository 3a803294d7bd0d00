"""The backend as a run sees it: its float matmul, optimizers and compiler pass the self-check first."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from hwqat.backend.facade import Backend
from hwqat.backend.fused import step
from hwqat.backend.hook_results import AdamKernel, AdamStep, Matmul, Moment
from hwqat.kernels import adam
from hwqat.kernels.layer_trial import exact_product
from hwqat.kernels.self_check import Faults, Mismatch, Trial, passing
from hwqat.plan_log import PlanLog

# Rows, depth and columns: of one token, of no multiple of any tile, and of whole tiles.
PRODUCTS = (1, 64, 48), (19, 70, 33), (128, 256, 64)
# Levels, the size of a block, and weights. Without levels the moments are floats.
MOMENTS = (256, 256, 2560), (16, 128, 1152), (0, 0, 777)


@dataclass(frozen=True)
class Offer:
    """What a backend offers by hooks of their own, in the form that the self-check takes."""

    name: str
    matmul: Matmul | None = None
    int16_matmul: Matmul | None = None
    fused_optimizer: str | None = None
    compile_backend: Any = None
    adam_kernel: AdamKernel | None = None


@dataclass(frozen=True)
class OfferTrial(Trial):
    def _try_matmul(self, matmul: Matmul) -> None:
        random, tolerance = torch.Generator().manual_seed(0), max(1e-5, torch.finfo(self.dtype).eps)
        for rows, depth, columns in PRODUCTS:
            a, b = (torch.randn(n, depth, generator=random).to(self.dtype) for n in (rows, columns))
            expected, terms = exact_product(a, b.T)
            for given in product(self._layouts(a), self._layouts(b.T)):
                self._expect(matmul(*given), expected, tolerance * (expected.abs() + 2 * terms), self.dtype)
                self._expect_unchanged(given, (a, b.T))

    def _try_int16_matmul(self, matmul: Matmul) -> None:
        random = torch.Generator().manual_seed(0)
        for rows, depth, columns in *PRODUCTS, (35, 2100, 17):
            a, b = (
                torch.randn(n, depth, generator=random) * torch.logspace(-6, 6, n).unsqueeze(1)
                for n in (rows, columns)
            )
            b[0] = a[0]  # whose product is the largest that their lengths allow
            bound = 1e-4 * torch.outer(a.norm(dim=1), b.norm(dim=1))
            for given in product(self._layouts(a), self._layouts(b.T)):
                self._expect(matmul(*given), exact_product(a, b.T)[0], bound, torch.float32)
                self._expect_unchanged(given, (a, b.T))

    def _layouts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.contiguous().to(self.device, copy=True), x.T.contiguous().to(self.device, copy=True).T

    def _try_fused_optimizer(self, optimizer: str) -> None:
        found, expected = step(optimizer, self.dtype, self.device, fused=True), step(optimizer, self.dtype)
        bound = torch.tensor(max(1e-5, 2 * torch.finfo(self.dtype).eps))
        self._expect(found.to(self.device), expected, bound, None)

    def _try_adam_kernel(self, kernel: AdamKernel) -> None:
        for levels, block, count in MOMENTS:
            rates: dict[str, Any] = {"lr": 0.25, "betas": (0.5, 0.75), "eps": 0.01, "weight_decay": 0.25}
            settings = AdamStep(number=3, decoupled=levels != 16, **rates)
            weight, grad, moments = self._adam_operands(levels, block, count, self.device)
            expected, slope, wanted = self._adam_operands(levels, block, count, torch.device("cpu"))
            expected = expected.float()  # which the definition then does not round
            with torch.random.fork_rng([]):
                kernel(weight, grad, *moments, settings)
            adam.adam_step(expected, slope, *wanted, settings)
            self._expect(weight, expected, 1e-5 + torch.finfo(self.dtype).eps * expected.abs(), self.dtype)
            self._expect_unchanged([grad], [slope])
            for found, values in zip(map(adam.values_of, moments), map(adam.values_of, wanted), strict=True):
                # A difference in the last bit may flip a few codes.
                differs = (found.cpu() - values).abs() > 1e-5 * values.abs()
                if differs.float().mean() > 0.005 or not found.isfinite().all():
                    raise Mismatch("its moments differ from the reference's")

    def _adam_operands(
        self, levels: int, block: int, count: int, device: torch.device
    ) -> tuple[Tensor, Tensor, tuple[Moment, Moment]]:
        weight, grad, mean, spread = torch.randn(4, count, generator=torch.Generator().manual_seed(0))
        for x in grad, mean, spread:
            x *= torch.logspace(-3, 0, count)

        def moment(values: Tensor, lowest: float) -> Moment:
            if not levels:
                return Moment(values.to(device, self.dtype))
            codes = torch.empty(count // 2 if levels == 16 else count, dtype=torch.uint8)
            codebook = tuple(torch.linspace(lowest, 1, levels).pow(3).tolist())
            adam.store(Moment(codes, scales := torch.empty(count // block), codebook), values)
            return Moment(codes.to(device), scales.to(device), codebook)

        moments = moment(mean, -1), moment(spread.square(), 0)
        return weight.to(device, self.dtype), grad.to(device, self.dtype), moments

    def _try_compile_backend(self, compiler: Any) -> None:
        def function(x: Tensor) -> Tensor:
            return (x * x + 1).sum(1)

        x = torch.linspace(-1, 1, 64).view(4, 16)
        given = x.to(self.device, copy=True).requires_grad_()
        with torch.enable_grad():
            found = torch.compile(function, backend=compiler)(given)
            (slope,) = torch.autograd.grad(found.sum(), given)
        for result, expected in (found, function(x)), (slope, 2 * x):
            self._expect(result, expected, torch.tensor(1e-4), torch.float32)


class CheckedBackend(Backend):
    def __init__(self, backend: Backend, native: bool, log: PlanLog) -> None:
        """Wrap a backend. Without `native` it offers no matmul; the others have config keys of their own."""
        vars(self).update(vars(backend))
        self._native, self._log = native, log
        self._faults: dict[object, Faults] = {}

    def matmul(self, dtype: torch.dtype) -> Matmul | None:
        return self._passing(dtype, matmul=super().matmul(dtype)).matmul if self._native else None

    def int16_matmul(self) -> Matmul | None:
        return (
            self._passing(torch.float32, int16_matmul=super().int16_matmul()).int16_matmul
            if self._native
            else None
        )

    def fused_optimizer(self, optimizer: str, dtype: torch.dtype) -> bool:
        is_offered = super().fused_optimizer(optimizer, dtype)
        return is_offered and bool(self._passing(dtype, optimizer, fused_optimizer=optimizer).fused_optimizer)

    def adam_kernel(self, dtype: torch.dtype) -> AdamKernel | None:
        return self._passing(dtype, adam_kernel=super().adam_kernel(dtype)).adam_kernel

    def compiler(self) -> Any:
        """Return the `backend` for `torch.compile`, or None. Ask only to compile: the trial takes seconds."""
        return self._passing(torch.float32, compile_backend=self.capabilities.compile_backend).compile_backend

    def _passing(self, dtype: torch.dtype, variant: str = "", **offered: Any) -> Offer:
        known = self._faults.setdefault(variant, {})
        return passing(Offer(self.name, **offered), offered, OfferTrial(dtype, self.device), known, self._log)
