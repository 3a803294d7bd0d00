"""Spreading a model over the ranks with FSDP2."""

import gc
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard

from hwqat.config import schema
from hwqat.distributed import world
from hwqat.distributed.dtensors import keep_rows
from hwqat.errors import UserError
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.models.structure import ModelStructure
from hwqat.plan_log import PlanLog


class Sharding:
    """A plan to shard. Parameters keep their dtype when gathered, so QAT layers round the fp32 master."""

    def __init__(self, config: schema.Sharding, context: DeviceContext) -> None:
        self.replicas = config.replicas
        self.shards = world.size() // config.replicas
        self.offload = config.cpu_offload
        self._context = context

    @classmethod
    def planned(cls, config: schema.Sharding, context: DeviceContext, log: PlanLog) -> "Sharding | None":
        """Return the sharding for this run's ranks, or None if there is only one."""
        count = world.size()
        if count % config.replicas:
            raise UserError(f"sharding.replicas={config.replicas} does not divide the {count} rank(s).")
        if count == 1:
            if config.cpu_offload:
                raise UserError(
                    "sharding.cpu_offload needs several ranks. On one, optimizer.cpu_offload moves the "
                    "gradients and the optimizer's state to the host."
                )
            return None
        sharding = cls(config, context)
        layout = f"{sharding.shards} shard{'s' if sharding.shards > 1 else ''}"
        layout = f"{config.replicas} replicas of {layout}" if config.replicas > 1 else layout
        carrier = context.backend.dist_backend(config.cpu_offload)
        place = ", kept on the host" if config.cpu_offload else ""
        log.decide("ranks", f"{count}: {layout}, over {carrier}{place}")
        if config.cpu_offload and context.backend.shares_host_memory:
            log.note("sharding.cpu_offload saves nothing here: this device's memory is the host's.")
        return sharding

    @cached_property
    def _mesh(self) -> DeviceMesh:
        sizes = {"replica": self.replicas} if self.replicas > 1 else {}
        sizes["shard"] = self.shards
        return init_device_mesh(self._context.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    def check(self, model: nn.Module) -> None:
        if scalars := [name for name, value in model.named_parameters() if value.ndim == 0]:
            raise UserError(f"FSDP cannot shard this model, because its parameter {scalars[0]} is a scalar.")

    def scatter(self, model: nn.Module, structure: ModelStructure, dtypes: Mapping[str, torch.dtype]) -> None:
        """Shard a model whose weights are mapped from their files, casting the parameters in `dtypes`."""
        gc.collect()  # FSDP's hooks make a cycle, so an earlier model may still be on the device
        values = dict(model.named_parameters())
        blanks = {}
        for name, value in values.items():
            blank = torch.empty_like(value, dtype=dtypes.get(name), device="meta")
            blanks[value] = nn.Parameter(blank, value.requires_grad)
        for module in model.modules():
            for name, value in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, blanks[value])
        buffers = dict(model.named_buffers(remove_duplicate=False))
        self.shard(model, structure)
        model.to_empty(device=HOST if self.offload else self._context.device)
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer.to(self._context.device))
        for name, parameter in model.named_parameters():
            keep_rows(parameter, values[name])

    def shard(self, model: Any, structure: ModelStructure) -> None:
        """Cut up a model that is on the meta device."""
        pinned = self._context.backend.capabilities.pinned_memory
        policy = CPUOffloadPolicy(pin_memory=pinned) if self.offload else OffloadPolicy()
        for module in (*structure.blocks_of(model), model):
            # The root stays whole after its forward pass, because the loss then reads the head.
            is_block = module is not model
            unit = fully_shard(module, mesh=self._mesh, reshard_after_forward=is_block, offload_policy=policy)
            # The loss is already divided by the whole step's weight, so the ranks' gradients add up.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)


def reshard(model: nn.Module) -> None:
    """Shard the root's parameters again, which a forward pass without a backward pass leaves gathered."""
    if isinstance(model, FSDPModule):
        model.reshard()
