"""Tensors that may be sharded by rows over the ranks. On a plain tensor each function does nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    """Return this rank's rows, in the same memory."""
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def local_rows(tensor: Tensor) -> range:
    """Return which rows this rank has. FSDP cuts as `torch.chunk` does, so the last may get few or none."""
    rows = range(len(torch.atleast_1d(local(tensor))))
    if not isinstance(tensor, DTensor):
        return rows
    mesh = tensor.device_mesh
    most = -(-len(tensor) // mesh.size(mesh.ndim - 1))
    first = min(len(tensor), most * mesh.get_local_rank(mesh.ndim - 1))
    return range(first, first + len(rows))


@torch.no_grad()
def whole(tensor: Tensor) -> Tensor:
    """Return the whole tensor, gathered on the device even from offloaded shards: training computes there."""
    if not isinstance(tensor, DTensor):
        return tensor
    return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()


@contextmanager
def gathered(module: nn.Module, recurse: bool = True) -> Iterator[None]:
    """Make the parameters of `module` whole on every rank, for the time of the block."""
    sharded = [
        (owner, name, parameter)
        for owner in (module.modules() if recurse else [module])
        for name, parameter in owner.named_parameters(recurse=False)
        if isinstance(parameter, DTensor)
    ]
    try:
        for owner, name, parameter in sharded:
            setattr(owner, name, nn.Parameter(whole(parameter), parameter.requires_grad))
        yield
    finally:
        for owner, name, parameter in sharded:
            setattr(owner, name, parameter)


@torch.no_grad()
def keep_rows(sharded: Tensor, values: Tensor) -> None:
    """Fill this rank's shard from the whole tensor, of which no other row is read."""
    rows = local_rows(sharded)
    if rows:
        local(sharded).copy_(values[rows.start : rows.stop])
