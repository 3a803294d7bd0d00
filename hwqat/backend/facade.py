"""The typed face of one backend. Nothing else calls its hooks."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import pluggy
import torch

from hwqat.backend import defaults, hookspecs
from hwqat.backend.hook_results import API_VERSION, BackendInfo, Capabilities, MemoryStats, Probe
from hwqat.distributed import world
from hwqat.errors import suggestion
from hwqat.host import thread_count

if TYPE_CHECKING:
    from hwqat.backend.hook_results import AdamKernel, Matmul, ModelKernels, QuantKernels, SolverKernels
    from hwqat.grids.scheme import Scheme

HOOKS = tuple(name for name in vars(hookspecs) if name.startswith("hwqat_"))


class Backend:
    """One plugin and the defaults, in a manager of their own so that no other plugin can answer."""

    def __init__(self, plugin: object, index: int = 0) -> None:
        """Register `plugin`, and raise if it does not fit the hook specs."""
        self.plugin = plugin
        self.index = index
        self._manager = pluggy.PluginManager("hwqat")
        self._manager.add_hookspecs(hookspecs)
        self._manager.register(defaults, "defaults")
        self._manager.register(plugin, "backend")
        self._hooks = self._manager.hook
        self._implemented = {caller.name for caller in self._manager.get_hookcallers(plugin) or ()}
        self._check_hook_names()
        for required in ("hwqat_backend_info", "hwqat_probe"):
            if not self.implements(required):
                raise ValueError(f"it does not implement {required}")
        self.info: BackendInfo = self._hooks.hwqat_backend_info()
        if (theirs := self.info.api_version) != API_VERSION:
            raise ValueError(f"it is written for plugin API {theirs}, and this hwqat has API {API_VERSION}")

    def _check_hook_names(self) -> None:
        """Refuse a hook that is misspelt or unmarked: it would never be called, and its default would be."""
        for name in dir(self.plugin):
            if name.startswith("hwqat_") and callable(getattr(self.plugin, name)):
                if name not in HOOKS:
                    raise ValueError(f"{name} is not a hook. {suggestion(name, HOOKS)}")
                if not self.implements(name):
                    raise ValueError(f"{name} lacks the @hookimpl decorator")
        self._manager.check_pending()

    @property
    def name(self) -> str:
        return self.info.name

    @cached_property
    def device(self) -> torch.device:
        # Host tensors carry no index, and torch.device("cpu", 0) would not equal theirs.
        cpu = torch.device("cpu")
        return cpu if self.info.device_type == cpu.type else torch.device(self.info.device_type, self.index)

    def implements(self, hook: str) -> bool:
        """Return whether the plugin itself answers `hook`."""
        return hook in self._implemented

    @cached_property
    def probe(self) -> Probe:
        return cast(Probe, self._hooks.hwqat_probe())

    @cached_property
    def capabilities(self) -> Capabilities:
        return cast(Capabilities, self._hooks.hwqat_capabilities(device=self.device))

    @property
    def shares_host_memory(self) -> bool:
        return self.device.type == "cpu" or self.capabilities.shares_host_memory

    def raw_memory_stats(self) -> MemoryStats:
        return cast(MemoryStats, self._hooks.hwqat_memory_stats(device=self.device))

    def memory_stats(self) -> MemoryStats:
        """Return the memory statistics, or empty ones: some drivers raise, which must not end a run."""
        try:
            return self.raw_memory_stats()
        except Exception:
            return MemoryStats()

    def reset_peak_memory(self) -> None:
        with suppress(Exception):
            self._act("hwqat_reset_peak_memory")

    def release_memory(self, keep: int = 0) -> None:
        self._act("hwqat_release_memory", keep=keep)

    def fused_optimizer(self, optimizer: str, dtype: torch.dtype) -> bool:
        return bool(self._hooks.hwqat_fused_optimizer(optimizer=optimizer, dtype=dtype, device=self.device))

    def adam_kernel(self, dtype: torch.dtype) -> AdamKernel | None:
        return cast("AdamKernel | None", self._hooks.hwqat_adam_kernel(dtype=dtype, device=self.device))

    def dist_backend(self, cpu_offload: bool) -> str | None:
        return cast("str | None", self._hooks.hwqat_dist_backend(cpu_offload=cpu_offload))

    def quant_kernels(
        self, scheme: Scheme, in_features: int, out_features: int, dtype: torch.dtype
    ) -> QuantKernels | None:
        kernels = self._hooks.hwqat_quant_kernels(
            scheme=scheme, in_features=in_features, out_features=out_features, dtype=dtype, device=self.device
        )
        return cast("QuantKernels | None", kernels)

    def model_kernels(self, dtype: torch.dtype) -> ModelKernels | None:
        return cast("ModelKernels | None", self._hooks.hwqat_model_kernels(dtype=dtype, device=self.device))

    def matmul(self, dtype: torch.dtype) -> Matmul | None:
        return cast("Matmul | None", self._hooks.hwqat_matmul(dtype=dtype, device=self.device))

    def int16_matmul(self) -> Matmul | None:
        return cast("Matmul | None", self._hooks.hwqat_int16_matmul(device=self.device))

    def solver_kernels(self) -> SolverKernels | None:
        return cast("SolverKernels | None", self._hooks.hwqat_solver_kernels(device=self.device))

    def profiler_activities(self) -> list[Any]:
        return list(self._hooks.hwqat_profiler_activities())

    def profiler(self) -> Any:
        return self._hooks.hwqat_profiler()

    def activate(self) -> None:
        if (threads := thread_count(torch.get_num_threads())) < torch.get_num_threads():
            torch.set_num_threads(threads)
        self._act("hwqat_activate", ranks=world.size())

    def synchronize(self) -> None:
        self._act("hwqat_synchronize")

    def rng_state(self) -> torch.Tensor:
        return cast(torch.Tensor, self._hooks.hwqat_rng_state(device=self.device))

    def set_rng_state(self, state: torch.Tensor) -> None:
        self._act("hwqat_set_rng_state", state=state)

    def seed(self, seed: int) -> None:
        """Seed the host's generator and this device's. `torch.manual_seed` would touch every device."""
        torch.default_generator.manual_seed(seed)
        module = torch.get_device_module(self.device)
        if start := getattr(module, "manual_seed", None) or getattr(module, "manual_seed_all", None):
            start(seed)

    def _act(self, hook: str, **arguments: object) -> None:
        """Call a hook that acts. It returns None, after which pluggy would run the default as well."""
        without = [defaults] if self.implements(hook) else []
        self._manager.subset_hook_caller(hook, without)(device=self.device, **arguments)
