"""Running a model whose blocks stay on the host, as they are stored, but for the one that is computing."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.layers.replacing import standing_in
from hwqat.memory.spill import Spill


def stream_blocks(model: nn.Module, blocks: Sequence[str], device: torch.device, widen: bool) -> None:
    """Move all but the `blocks` to the device. Each of those goes there for its forward pass, and if `widen`,
    in fp32. No gradient reaches them."""
    with standing_in(model, dict.fromkeys(blocks, nn.Identity())):
        model.to(device)
    for name in blocks:
        _Streamed(model.get_submodule(name), device, widen)


def spill_module(module: nn.Module, spill: Spill) -> None:
    """Move those of a module's tensors that are on the host to the spill."""
    for _, _, tensor in _slots(module):
        if tensor.is_cpu and tensor.is_contiguous():
            tensor.data = spill(tensor.data)


class _Streamed:
    def __init__(self, block: nn.Module, device: torch.device, widen: bool) -> None:
        self._slots, self._device, self._widen = list(_slots(block)), device, widen
        block.register_forward_pre_hook(self._arrive, prepend=True)
        block.register_forward_hook(self._leave, always_call=True)

    def _arrive(self, *_: Any) -> None:
        for holder, name, tensor in self._slots:
            dtype = torch.float32 if self._widen and tensor.is_floating_point() else tensor.dtype
            holder[name] = tensor.to(self._device).to(dtype)

    def _leave(self, *_: Any) -> None:
        for holder, name, tensor in self._slots:
            holder[name] = tensor


def _slots(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    for owner in module.modules():
        for holder in (owner._parameters, owner._buffers):
            yield from ((holder, name, tensor) for name, tensor in holder.items() if tensor is not None)
