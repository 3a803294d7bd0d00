"""The device that a run computes on, with its checked kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch

from hwqat.backend.discovery import select
from hwqat.backend.facade import Backend
from hwqat.backend.hook_results import Matmul, ModelKernels
from hwqat.config.schema import RunConfig, TrainingConfig
from hwqat.errors import UserError
from hwqat.kernels.checked_backend import CheckedBackend
from hwqat.kernels.choosing import KernelChooser
from hwqat.kernels.solver import Solver
from hwqat.memory.plan import MemoryPlan
from hwqat.plan_log import PlanLog
from hwqat.stopwatch import Stopwatch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
INT16 = "int16"
"""As a `dtype`: tensors are fp32, and large products round their operands to 16-bit integers."""
HOST = torch.device("cpu")


@cache
def host_memory() -> MemoryPlan:
    """Return the plan for work on the host, whichever device a run computes on."""
    return MemoryPlan(select("cpu"))


@dataclass(frozen=True)
class DeviceContext:
    backend: CheckedBackend
    dtype: torch.dtype
    """The type to compute in, whatever the weights are kept in."""
    dtype_name: str
    """As the config has it."""
    matmul: Matmul
    kernels: KernelChooser
    memory: MemoryPlan
    timing: Stopwatch = field(default_factory=Stopwatch)

    @classmethod
    def open(
        cls,
        backend: Backend,
        log: PlanLog,
        dtype: str = "auto",
        native: bool = True,
        rounds_gradients: bool = False,
    ) -> "DeviceContext":
        """Settle the dtype and log the device. Without `native`, the backend's kernels stay unused."""
        log.decide("device", f"{backend.name}, {backend.probe.devices[backend.index]}")
        for line in backend.probe.notes:
            log.note(line)
        capabilities, backend = backend.capabilities, CheckedBackend(backend, native, log)
        if dtype == "auto" and "bf16" in capabilities.fast_dtypes:
            dtype = "bf16"
        int16 = backend.int16_matmul() if dtype in ("auto", INT16) else None
        if dtype == INT16 and not int16:
            log.note("No kernel here multiplies in int16, so fp32 runs.")
        stored = "fp32" if dtype in ("auto", INT16) else dtype
        if stored not in capabilities.dtypes:
            raise UserError(f"dtype={stored} does not work on this {backend.name} device. Use dtype=auto.")
        if stored not in capabilities.fast_dtypes:
            log.note(f"{stored} is slow on this device; dtype=auto takes the fastest.")
        log.decide("dtype", name := INT16 if int16 else stored)
        matmul = int16 or backend.matmul(DTYPES[stored]) or torch.mm
        kernels = KernelChooser(backend, DTYPES[stored], matmul, native, log, bool(int16), rounds_gradients)
        return cls(backend, DTYPES[stored], name, matmul, kernels, MemoryPlan(backend))

    @classmethod
    def for_config(cls, backend: Backend, log: PlanLog, config: RunConfig) -> "DeviceContext":
        rounds_gradients = isinstance(config, TrainingConfig) and config.trained_quant.rounds_gradients
        return cls.open(backend, log, config.dtype, config.quant.kernels == "auto", rounds_gradients)

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def factorizing_device(self) -> torch.device:
        return self.device if self.backend.capabilities.cholesky else HOST

    @property
    def model_kernels(self) -> ModelKernels:
        return self.kernels.for_model

    def in_int8(self) -> "DeviceContext":
        """Return the context in which large products are in int8, if the backend has a kernel for that."""
        return replace(self, matmul=self.kernels.int8_matmul)

    @property
    def solver(self) -> Solver:
        return self.kernels.solver

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a stage of a run, and give freed memory back before and after it."""
        with self.timing(name):
            self.memory.release()
            yield
            self.memory.release()

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)
