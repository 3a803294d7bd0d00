"""Tensors whose bytes lie in a file. The system keeps them in memory while it has room, and no longer."""

from collections.abc import Sequence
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
        """Return a copy that lies in a file, or the tensor itself if it is not worth one."""
        return self.copy(tensor) if self.folder and tensor.nbytes >= LEAST_BYTES else tensor

    def made_folder(self) -> Path | None:
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return a copy on the host."""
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
