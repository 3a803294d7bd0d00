"""The npu plugin, unchanged, on the simulated device and a stand-in for the torch_npu package."""

import sys
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from typing import Any, Self

import torch

from hwqat_simulated.device import SimulatedDevice
from hwqat_simulated.limits import require
from hwqat_simulated.npu_missing import MISSING
from hwqat_simulated.npu_operators import OPERATORS
from hwqat_simulated.overlay import simulate


@cache
def npu() -> object:
    from hwqat_npu import plugin

    device = SimulatedDevice("npu", "Ascend 910B", missing_ops=MISSING)
    torch_npu = sys.modules["torch_npu"] = module_from_spec(ModuleSpec("torch_npu", None))
    vars(torch_npu).update(
        {operator.__name__: device.kernel(operator) for operator in OPERATORS},
        npu=device.module,
        npu_fusion_attention=_fusion_attention,
        distributed=SimpleNamespace(is_hccl_available=lambda: False),
        profiler=SimpleNamespace(
            __name__="torch_npu.profiler",
            ProfilerActivity=ProfilerActivity,
            profile=Profile,
            schedule=torch.profiler.schedule,
        ),
    )
    return simulate(plugin, device)


def _fusion_attention(*args: object, **kwargs: object) -> None:
    """Refuse to run. transformers imports this wherever it finds an NPU, but only for flash attention."""
    raise NotImplementedError("The stand-in for torch_npu does not simulate flash attention")


class ProfilerActivity(Enum):
    CPU = "CPU"
    NPU = "NPU"


class Profile:
    """Traces the host. Like torch_npu's, it has its own activities, and no `key_averages` or `events`."""

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], Any] | None = None,
        on_trace_ready: Callable[..., Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
    ) -> None:
        require(all(isinstance(one, ProfilerActivity) for one in activities or ()), "activities are its own")
        self._host = torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU],
            schedule=schedule,
            on_trace_ready=(lambda _: on_trace_ready(self)) if on_trace_ready else None,
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
            with_flops=with_flops,
        )
        self.start, self.stop, self.step = self._host.start, self._host.stop, self._host.step

    def export_chrome_trace(self, output_path: str) -> None:
        self._host.export_chrome_trace(output_path)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
