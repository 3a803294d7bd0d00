"""Kernels that follow a model, which the user's trainer may move to a device or run under autocast."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.backend.discovery import discover
from hwqat.errors import UserError
from hwqat.kernels.choosing import Use
from hwqat.kernels.device import DTYPES, DeviceContext
from hwqat.layers.qat_linear import QatLinear
from hwqat.layers.qat_weights import weight_rounding
from hwqat.plan_log import PlanLog


class KernelFollower:
    def __init__(self, native: bool, log: PlanLog) -> None:
        self._native = native
        self._log = log
        self._contexts: dict[tuple[torch.device, torch.dtype], DeviceContext] = {}
        self._head_is_due = False

    def __deepcopy__(self, _: object) -> "KernelFollower":
        return self

    def context_for(self, weight: Tensor) -> DeviceContext:
        """For the weight's device, and the dtype that it would be multiplied in now."""
        device = weight.device
        dtype = (
            torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else weight.dtype
        )
        if (device, dtype) not in self._contexts:
            self._contexts[device, dtype] = self._open(device, dtype)
        return self._contexts[device, dtype]

    def follow(self, model: nn.Module, use: Use) -> None:
        for module in model.modules():
            if isinstance(module, QatLinear) or weight_rounding(module):
                module.register_forward_pre_hook(partial(self._before_pass, use=use), prepend=True)

    def bind(self, module: Any, context: DeviceContext, use: Use) -> None:
        choose = context.kernels.for_layer
        if isinstance(module, QatLinear):
            module.kernels = choose(
                module.kernels.grid.scheme, module.weight.shape, use, module.kernels.transposed
            )
        elif rounding := weight_rounding(module):
            rounding.kernels = {
                name: choose(own.grid.scheme, getattr(module, name).shape, use)
                for name, own in rounding.kernels.items()
            }

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_pass(self, module: nn.Module, _: Any, use: Use) -> None:
        rounding = weight_rounding(module)
        weight = getattr(module, next(iter(rounding.kernels)) if rounding else "weight")
        self.bind(module, self.context_for(weight), use)
        if rounding and isinstance(module, nn.Embedding | nn.Linear) and torch.is_grad_enabled():
            was_due, self._head_is_due = self._head_is_due, isinstance(module, nn.Embedding)
            if was_due and self._head_is_due:
                self._log.note(
                    "The loss does not call the model's head, as in TRL's trainers, so it sees the head "
                    "unrounded. The head is rounded when the model is saved."
                )

    def _open(self, device: torch.device, dtype: torch.dtype) -> DeviceContext:
        usable = [one.backend for one in discover() if one.backend and one.status == "available"]
        fitting = [backend for backend in usable if backend.info.device_type == device.type]
        if not fitting:
            raise UserError(
                f"No usable backend has the device {device}. `hwqat backends list` gives the reasons."
            )
        best = max(fitting, key=lambda backend: backend.info.priority)
        backend = type(best)(best.plugin, device.index or 0)
        name = next((name for name, known in DTYPES.items() if known == dtype), None)
        if name is None:
            remedy = "Load the model in fp32, and train with bf16 or without autocast."
            raise UserError(f"Quantized layers compute in fp32 or bf16, not in {dtype}. {remedy}")
        return DeviceContext.open(backend, self._log, name, self._native)
