"""What `torch.cuda` is to a GPU, for the simulated device."""

from contextlib import AbstractContextManager, nullcontext
from types import ModuleType, SimpleNamespace

import torch

from hwqat_simulated.memory import TOTAL, Memory


class DeviceModule(ModuleType):
    """One device, which does its work at once and shares the host's random generator."""

    memory: Memory

    def __init__(self, device_type: str, product: str, properties: dict[str, object]) -> None:
        super().__init__(f"torch.{device_type}")
        self._properties = SimpleNamespace(name=product, total_memory=TOTAL, **properties)

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def is_bf16_supported(self, including_emulation: bool = False) -> bool:
        return True

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def get_device_name(self, device: object = None) -> str:
        return str(self._properties.name)

    def get_device_properties(self, device: object = None) -> SimpleNamespace:
        return self._properties

    def device(self, device: object) -> AbstractContextManager[None]:
        return nullcontext()

    def set_device(self, device: object) -> None:
        """Do nothing: there is only one."""

    def synchronize(self, device: object = None) -> None:
        """Do nothing: no work is ever queued."""

    def empty_cache(self) -> None:
        """Do nothing: no memory is ever cached."""

    def manual_seed_all(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def get_rng_state(self, device: object = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: torch.Tensor, device: object = None) -> None:
        torch.set_rng_state(new_state)

    def _is_in_bad_fork(self) -> bool:
        return False

    def memory_stats(self, device: object = None) -> dict[str, int]:
        counts = {"current": self.memory.allocated, "peak": self.memory.peak}
        kinds = "allocated", "reserved", "active"
        return {f"{kind}_bytes.all.{when}": count for kind in kinds for when, count in counts.items()}

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        return self._properties.total_memory - self.memory.allocated, self._properties.total_memory

    def reset_peak_memory_stats(self, device: object = None) -> None:
        self.memory.peak = self.memory.allocated
