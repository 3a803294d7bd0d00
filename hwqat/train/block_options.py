"""Options that trade memory against time and leave the result alone: checkpointing, offloading, compile."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.config.schema import TrainingConfig
from hwqat.errors import UserError
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.models.structure import ModelStructure
from hwqat.plan_log import PlanLog

MIN_OFFLOADED_BYTES = 1024


class BlockOptions:
    def __init__(self, config: TrainingConfig, skeleton: Any, context: DeviceContext, log: PlanLog) -> None:
        capabilities = context.backend.capabilities
        self._device = context.device
        self._pinned = capabilities.pinned_memory
        self._checkpointing = config.train.activation_checkpointing
        self._offloading = config.train.activation_offloading and not context.backend.shares_host_memory
        self.compiler = context.backend.compiler() if config.compile else None
        if self._checkpointing and not skeleton.supports_gradient_checkpointing:
            raise UserError(f"{type(skeleton).__name__} does not support train.activation_checkpointing.")
        if config.train.activation_offloading and not self._offloading:
            log.note("train.activation_offloading saves nothing here: this device's memory is the host's.")
        if config.compile and not self.compiler:
            log.note(f"{context.backend.name} cannot compile here, so the model runs eagerly.")
        used = {
            "activation checkpointing": self._checkpointing,
            "activation offloading": self._offloading,
            f"compiled with {self.compiler}": self.compiler,
        }
        if any(used.values()):
            log.decide("blocks", ", ".join(name for name, on in used.items() if on))

    def apply(self, model: Any, structure: ModelStructure) -> None:
        if self._checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
        if self.compiler:
            for block in structure.blocks_of(model):
                block.compile(backend=self.compiler)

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
