"""A simulated accelerator, on which a plugin's own code runs without its hardware.

`simulate` and `SimulatedDevice` are public, for the authors of backends.
"""

from hwqat_simulated.device import SimulatedDevice
from hwqat_simulated.overlay import simulate

__all__ = ["SimulatedDevice", "simulate"]
