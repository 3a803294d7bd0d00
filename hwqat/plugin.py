"""The public API for backends: all that a plugin may import from hwqat."""

from hwqat.backend.answers import BackendInfo, Capabilities, MemoryStats, Probe, QuantKernels
from hwqat.backend.hookspecs import hookimpl
from hwqat.quant.reference import QuantizedWeight
from hwqat.quant.schemes import Scheme

__all__ = [
    "BackendInfo",
    "Capabilities",
    "MemoryStats",
    "Probe",
    "QuantKernels",
    "QuantizedWeight",
    "Scheme",
    "hookimpl",
]
