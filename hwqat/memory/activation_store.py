"""A list of activations that wait for a later pass."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from hwqat.memory.spill import Spill


class ActivationStore:
    """Keeps batches in the spill, if that has a folder, and yields them on the device."""

    def __init__(self, device: torch.device, spill: Spill, batches: Iterable[Tensor] = ()) -> None:
        self._device, self._spill = device, spill
        self.stored: list[Tensor] = []
        for batch in batches:
            self.append(batch)

    def __len__(self) -> int:
        return len(self.stored)

    def __iter__(self) -> Iterator[Tensor]:
        return (batch.to(self._device) for batch in self.stored)

    def append(self, batch: Tensor) -> None:
        self.stored.append(self._spill(batch) if self._spill.folder else batch.to(self._device))

    def every(self, step: int) -> "ActivationStore":
        """Return a store that shares some of the batches."""
        some = ActivationStore(self._device, self._spill)
        some.stored = self.stored[::step]
        return some

    @property
    def lengths(self) -> list[int]:
        return [len(batch) for batch in self.stored]
