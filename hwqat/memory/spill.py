"""Tensors whose bytes lie in a file. The system keeps them in memory while it has room, and no longer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
from torch import Tensor

LEAST_BYTES = 1 << 16  # a process may map only about 65,000 files
BYTES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Spill:
    folder: Path | None = None
    """Without one, nothing is spilled. A file there loses its name at once, and ends with its tensor."""

    def __call__(self, tensor: Tensor) -> Tensor:
        """The tensor itself, if it is not worth a file."""
        return self.copy(tensor) if self.folder and tensor.nbytes >= LEAST_BYTES else tensor

    def made_folder(self) -> Path | None:
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """On the host."""
        return self.empty(tensor.shape, dtype or tensor.dtype).copy_(tensor.detach())

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = prod(shape) * dtype.itemsize
        if self.folder is None or size < LEAST_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        with NamedTemporaryFile(dir=self.made_folder()) as file:
            # In a sparse file, a full disk would show only later, as SIGBUS.
            for start in range(0, size, BYTES_AT_ONCE):
                file.write(bytes(min(BYTES_AT_ONCE, size - start)))
            file.flush()
            return torch.from_file(file.name, True, prod(shape), dtype=dtype, device="cpu").view(shape)


NO_SPILL = Spill()


class ActivationStore:
    """Batches that wait in a spill, and come to the device as they are read."""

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

    def like(self, batches: Iterable[Tensor] = ()) -> "ActivationStore":
        """Another, in the same place."""
        return ActivationStore(self._device, self._spill, batches)

    @property
    def lengths(self) -> list[int]:
        return [len(batch) for batch in self.stored]
