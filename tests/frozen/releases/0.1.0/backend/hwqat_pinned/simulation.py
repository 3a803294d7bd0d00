"""The plugin on hwqat's simulated device, for `hwqat backends check --simulate pinned`."""

from functools import cache

from hwqat_simulated import SimulatedDevice, simulate

from hwqat_pinned import plugin


@cache  # a process can register only one device
def start() -> object:
    # Stand in for your own kernels here, with device.kernel and device.implement.
    device = SimulatedDevice("simulated", "pinned")
    return simulate(plugin, device)
