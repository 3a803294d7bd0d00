"""A plugin as it runs on the simulated device: its own hooks, less what the simulation cannot do."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from types import ModuleType
from typing import Any

from hwqat.plugin import Probe
from hwqat_simulated.device import SimulatedDevice

NOTE = "This device is simulated on the CPU. Its speed says nothing about the hardware."


def simulate(plugin: object, device: SimulatedDevice) -> object:
    """Return `plugin` on `device`, labelled as simulated, without compiler, pinning, streams or ranks."""
    changes: dict[str, Callable[[Any], Any]] = {
        "hwqat_backend_info": lambda info: replace(info, device_type=device.device.type),
        "hwqat_probe": _labelled,
        "hwqat_capabilities": lambda can: (
            can and replace(can, compile_backend=None, pinned_memory=False, streams=False)
        ),
        "hwqat_dist_backend": lambda _: None,
    }
    overlay = ModuleType("simulated_plugin")
    for name in dir(plugin):
        if name.startswith("hwqat_"):
            hook = getattr(plugin, name)
            setattr(overlay, name, _changed(hook, changes[name]) if name in changes else hook)
    return overlay


def _labelled(probe: Probe) -> Probe:
    devices = tuple(name if "simulated" in name else f"simulated {name}" for name in probe.devices[:1])
    return replace(probe, devices=devices, notes=(*probe.notes, NOTE))


def _changed(hook: Callable[..., Any], change: Callable[[Any], Any]) -> Callable[..., Any]:
    @wraps(hook)  # which carries over the signature and the mark that pluggy reads
    def changed(*args: Any) -> Any:
        return change(hook(*args))

    return changed
