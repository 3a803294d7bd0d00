"""The owner of a run's memory: what lies on the device, the host and the disk, and when it is freed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import inf
from typing import TypeVar

import torch
from torch import Tensor

from hwqat.backend.facade import Backend
from hwqat.memory.activation_store import ActivationStore
from hwqat.memory.spill import NO_SPILL, Spill

Item = TypeVar("Item")


@dataclass(frozen=True)
class MemoryPlan:
    """None of its choices changes a result. `hwqat.planning.memory` makes them."""

    backend: Backend
    spill: Spill = NO_SPILL
    """For what would otherwise make the host's memory grow with the model."""
    streams_blocks: bool = False
    """Whether a model that is only run has just one block on the device at a time."""
    spills_activations: bool = False
    """Whether the activations that calibration will read again wait on disk."""
    graph_bytes: int = 0
    """The most for a batch's graph through the blocks, which spares sensitivity a second forward pass."""
    whole_on_each_rank: bool = False
    """Whether the float model is left unsharded while it is only run."""
    kv_cache_bytes: float = inf
    """The most for keys and values, as the model writes `self` text."""
    kept_bytes: int = 0
    """Up to this size the process keeps what it frees, since fresh pages are slow to get."""

    def spill_for(self, device: torch.device, size: float = inf) -> Spill:
        """Return the spill for `size` bytes in use on `device`. Only the host can compute from a file."""
        return self.spill if device.type == "cpu" and size > 0.6 * self.kept_bytes else NO_SPILL

    def activations(self, batches: Iterable[Tensor] = ()) -> ActivationStore:
        return ActivationStore(
            self.backend.device, self.spill if self.spills_activations else NO_SPILL, batches
        )

    def each(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the items, and give the host's freed memory back before each of them and after the last.

        A device with memory of its own keeps that for the next item, which is quicker than asking again.
        """
        release = self.release if self.backend.shares_host_memory else lambda: None
        for item in items:
            release()
            yield item
        release()

    def release(self, keeps: bool = True) -> None:
        """Give freed memory back. If the process `keeps` some, that is only once it has over `kept_bytes`."""
        self.backend.release_memory(self.kept_bytes if keeps else 0)
