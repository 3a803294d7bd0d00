"""What a run has finished before it has a checkpoint or a result, kept so that a kill does not undo it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from hwqat.distributed import collectives
from hwqat.output.folder import STAGES, Output
from hwqat.output.manifest import Damaged, read_manifest, write_manifest

FILE = "tensors.safetensors"
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Stages:
    """Every rank calls every method, and all get what the lead made. Tensors come back mapped from a file."""

    output: Output | None = None
    """Without one, nothing is kept."""

    def once(self, name: str, make: Callable[[], Tensors]) -> Tensors:
        found = self.recall(name)
        return self.keep(name, make()) if found is None else found

    def recall(self, name: str) -> Tensors | None:
        """None unless it is whole."""
        is_whole = self.output and self.recall_record(name) is not None
        return load_file(self.output / STAGES / name / FILE) if self.output and is_whole else None

    def keep(self, name: str, tensors: Tensors) -> Tensors:
        """In the place of any of that name."""
        if self.output is None:
            return tensors
        with self.output.caching(f"{STAGES}/{name}") as folder:
            stored = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
            collectives.on_lead(lambda: save_file(stored, folder / FILE))
            write_manifest(folder, {})
        return load_file(self.output / STAGES / name / FILE)

    def recall_record(self, name: str) -> dict[str, Any] | None:
        with suppress(Damaged):
            return read_manifest(self.output / STAGES / name) if self.output else None
        return None

    def keep_record(self, name: str, record: dict[str, Any]) -> None:
        if self.output:
            with self.output.caching(f"{STAGES}/{name}") as folder:
                write_manifest(folder, record)


NO_STAGES = Stages()
