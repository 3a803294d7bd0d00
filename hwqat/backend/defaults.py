"""The answers that stand behind every backend, for the hooks that it omits."""

from typing import Any

import torch

from hwqat.backend.hook_results import Capabilities, MemoryStats
from hwqat.backend.hookspecs import hookimpl


@hookimpl(trylast=True)
def hwqat_capabilities() -> Capabilities:
    return Capabilities()


@hookimpl(trylast=True)
def hwqat_memory_stats() -> MemoryStats:
    return MemoryStats()


@hookimpl(trylast=True)
def hwqat_fused_optimizer() -> bool:
    return False


@hookimpl(trylast=True)
def hwqat_profiler_activities() -> list[Any]:
    return [torch.profiler.ProfilerActivity.CPU]


@hookimpl(trylast=True)
def hwqat_profiler() -> Any:
    return torch.profiler


@hookimpl(trylast=True)
def hwqat_activate(device: torch.device) -> None:
    torch.get_device_module(device).set_device(device)


@hookimpl(trylast=True)
def hwqat_synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


# torch.cpu has no generator functions: the host's are on torch itself.
@hookimpl(trylast=True)
def hwqat_rng_state(device: torch.device) -> torch.Tensor:
    module = torch.get_device_module(device)
    return module.get_rng_state(device) if hasattr(module, "get_rng_state") else torch.get_rng_state()


@hookimpl(trylast=True)
def hwqat_set_rng_state(device: torch.device, state: torch.Tensor) -> None:
    module = torch.get_device_module(device)
    if hasattr(module, "set_rng_state"):
        module.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
