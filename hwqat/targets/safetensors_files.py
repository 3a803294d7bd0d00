"""A model's safetensors files, written as the tensors come, which wait for their file in a spill."""

import re
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from hwqat.memory.spill import Spill
from hwqat.models.spec import quiet
from hwqat.sources.extras import write_index
from hwqat.sources.files import SINGLE_FILE

FILE_BYTES = 2 << 30


class WeightFiles:
    def __init__(self, skeleton: Any, folder: Path, renames: bool = True) -> None:
        """Start the files. With a `skeleton` and `renames`, tensors get the names of its family's files."""
        self._renames = renames
        self._skeleton = skeleton
        self._folder = folder
        self._held: dict[str, Tensor] = {}
        self._held_bytes = 0
        self._parts: list[Path] = []

    def __enter__(self) -> "WeightFiles":
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if error is None:
            self.close()

    def add(self, tensors: dict[str, Tensor]) -> int:
        """Add the tensors of one weight, and return their bytes."""
        # transformers may join several tensors of a block into one as it saves, so files end between blocks.
        is_full = self._held_bytes >= FILE_BYTES
        if is_full and _block(next(iter(tensors))) != _block(next(reversed(self._held))):
            self._write()
        self._held |= {key: Spill(self._folder)(tensor.contiguous()) for key, tensor in tensors.items()}
        self._held_bytes += (size := sum(tensor.nbytes for tensor in tensors.values()))
        return size

    def close(self) -> None:
        """Write the last file and the index, and leave any skeleton's `config.json`."""
        self._write()
        if len(self._parts) == 1:
            self._parts[0].rename(self._folder / SINGLE_FILE)
            return
        count = len(self._parts)
        names = (f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1))
        write_index([part.rename(self._folder / name) for part, name in zip(self._parts, names, strict=True)])

    def _write(self) -> None:
        if self._skeleton is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            save_file(self._held, self._folder / SINGLE_FILE, {"format": "pt"})
        else:
            options = {"max_shard_size": 1 << 60, "save_original_format": self._renames}
            with quiet():
                self._skeleton.save_pretrained(self._folder, state_dict=self._held, **options)
        self._parts.append((self._folder / SINGLE_FILE).rename(self._folder / f"part-{len(self._parts)}"))
        self._held, self._held_bytes = {}, 0


def _block(key: str) -> str:
    """Return the key up to its first number, as in `model.layers.7.`"""
    return re.split(r"(?<=\d\.)", key)[0]
