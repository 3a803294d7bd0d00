"""The public API for backends: all that a plugin may import from hwqat."""

from hwqat.backend.answers import BackendInfo, Capabilities, MemoryStats, Probe, QuantKernels
from hwqat.backend.fused import fused_step_works
from hwqat.backend.hookspecs import hookimpl
from hwqat.quant.reference import QuantizedWeight, fake_quantize_activations, quantize_activations
from hwqat.quant.schemes import Scheme

__all__ = [
    "BackendInfo",
    "Capabilities",
    "MemoryStats",
    "Probe",
    "QuantKernels",
    "QuantizedWeight",
    "Scheme",
    "fake_quantize_activations",
    "fused_step_works",
    "hookimpl",
    "quantize_activations",
]
