"""The public API for backends: all that a plugin may import from hwqat."""

from hwqat.backend.fused import fused_step_works
from hwqat.backend.hook_results import (
    AdamStep,
    BackendInfo,
    Capabilities,
    Decoder,
    DecoderBlock,
    MemoryStats,
    ModelKernels,
    Moment,
    Probe,
    Projection,
    QuantKernels,
    SolverKernels,
)
from hwqat.backend.hookspecs import hookimpl
from hwqat.grids.activations import fake_quantize_activations, quantize_activations
from hwqat.grids.input_groups import fake_quantize_groups
from hwqat.grids.scheme import Scheme
from hwqat.grids.tensors import QuantizedActivations, QuantizedWeight
from hwqat.grids.vector_codebook import VectorCodebook
from hwqat.host import memory_bytes as host_memory_bytes
from hwqat.host import thread_count
from hwqat.kernels.int8_gradients import int8_input_gradient, int8_weight_gradient, split_scales

__all__ = [
    "AdamStep",
    "BackendInfo",
    "Capabilities",
    "Decoder",
    "DecoderBlock",
    "MemoryStats",
    "ModelKernels",
    "Moment",
    "Probe",
    "Projection",
    "QuantKernels",
    "QuantizedActivations",
    "QuantizedWeight",
    "Scheme",
    "SolverKernels",
    "VectorCodebook",
    "fake_quantize_activations",
    "fake_quantize_groups",
    "fused_step_works",
    "hookimpl",
    "host_memory_bytes",
    "int8_input_gradient",
    "int8_weight_gradient",
    "quantize_activations",
    "split_scales",
    "thread_count",
]
