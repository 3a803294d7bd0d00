"""Options that trade memory against time and leave the result alone: checkpointing, offloading, compile."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.config.schema import TrainingConfig
from hwqat.errors import UserError
from hwqat.kernels.device import Plan
from hwqat.train.optimizer import HOST

MIN_OFFLOADED_BYTES = 1024


def blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers of a model: the members of its largest module list."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


class Savers:
    def __init__(self, config: TrainingConfig, skeleton: Any, plan: Plan) -> None:
        capabilities = plan.backend.capabilities
        self._device = plan.device
        self._pinned = capabilities.pinned_memory
        self._checkpointing = config.train.activation_checkpointing
        self._offloading = config.train.activation_offloading and plan.device != HOST
        self._compiler = capabilities.compile_backend if config.compile else None
        if self._checkpointing and not skeleton.supports_gradient_checkpointing:
            raise UserError(f"{type(skeleton).__name__} does not support train.activation_checkpointing.")
        if config.train.activation_offloading and not self._offloading:
            plan.note("train.activation_offloading saves nothing here: this device's memory is the host's.")
        if config.compile and not self._compiler:
            plan.note(f"{plan.backend.name} cannot compile here, so the model runs eagerly.")
        used = {
            "activation checkpointing": self._checkpointing,
            "activation offloading": self._offloading,
            f"compiled with {self._compiler}": self._compiler,
        }
        if any(used.values()):
            plan.decisions["blocks"] = ", ".join(name for name, on in used.items() if on)

    def apply(self, model: Any) -> None:
        if self._checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
        if self._compiler:
            for block in blocks(model):
                block.compile(backend=self._compiler)

    def forward_pass(self) -> AbstractContextManager[Any]:
        if not self._offloading:
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(self._to_host, self._to_device)

    def _to_host(self, tensor: Tensor) -> tuple[Tensor, bool]:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if is_weight or tensor.device == HOST or tensor.nbytes < MIN_OFFLOADED_BYTES:
            return tensor.detach(), False
        copy = torch.empty_like(tensor, device=HOST, pin_memory=self._pinned)
        # Both copies are queued on one stream, so the second cannot overtake the first.
        return copy.copy_(tensor.detach(), non_blocking=self._pinned), True

    def _to_device(self, saved: tuple[Tensor, bool]) -> Tensor:
        tensor, moved = saved
        return tensor.to(self._device, non_blocking=self._pinned) if moved else tensor
