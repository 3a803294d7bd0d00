"""A simulated accelerator, on which a plugin's own code runs without its hardware.

`simulate`, `SimulatedDevice` and `counting` are public, for the authors of backends.
"""

from hwqat_simulated.device import SimulatedDevice
from hwqat_simulated.overlay import simulate
from hwqat_simulated.work import counting

__all__ = ["SimulatedDevice", "counting", "simulate"]
