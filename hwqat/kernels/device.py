"""What a run will do on its backend, settled before any weight is loaded."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from hwqat.backend.facade import Backend
from hwqat.errors import UserError
from hwqat.terminal import say

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Plan:
    """The backend and compute dtype, and the decisions that each part of the run adds for the user.

    A gap that only costs speed becomes a `note`. One that would change the result is a `UserError`.
    """

    def __init__(self, backend: Backend, dtype: str = "auto", native: bool = True) -> None:
        """Without `native`, the backend's `ModelKernels` stay unused."""
        self.native = native
        self.backend = backend
        self.device = backend.device
        self.decisions = {"device": f"{backend.name}, {backend.probe.devices[backend.index]}"}
        self.notes = list(backend.probe.notes)
        self._shown = False
        capabilities = backend.capabilities
        if dtype == "auto":
            dtype = "bf16" if "bf16" in capabilities.fast_dtypes else "fp32"
        if dtype not in capabilities.dtypes:
            raise UserError(f"dtype={dtype} does not work on this {backend.name} device. Use dtype=auto.")
        if dtype not in capabilities.fast_dtypes:
            self.note(f"{dtype} is slow on this device; dtype=auto takes the fastest.")
        self.decisions["dtype"] = dtype
        self.dtype = DTYPES[dtype]
        self.matmul = backend.matmul(self.dtype) or torch.mm

    def note(self, line: str) -> None:
        """Tell the user once: with the plan, or at once if that has been shown."""
        if line not in self.notes:
            self.notes.append(line)
            if self._shown:
                say(f"Note: {line}")

    def show(self) -> str:
        self._shown = True
        width = max(map(len, self.decisions)) + 2
        lines = [f"{topic:<{width}}{decision}" for topic, decision in self.decisions.items()]
        table = "\n".join("  " + line.replace("\n", "\n  " + " " * width) for line in lines)
        return "\n".join(["Plan", table, *(f"Note: {line}" for line in self.notes)])

    def autocast(self) -> AbstractContextManager[Any]:
        """Compute in the plan's dtype, whatever the weights are kept in."""
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)
