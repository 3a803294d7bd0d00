"""The questions that hwqat asks a backend.

An implementation may leave out parameters that it does not need. No parameter has a default value,
because pluggy 1.6 and 1.7 treat those differently.
"""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import torch

    from hwqat.backend.hook_results import (
        AdamKernel,
        BackendInfo,
        Capabilities,
        Matmul,
        MemoryStats,
        ModelKernels,
        Probe,
        QuantKernels,
        SolverKernels,
    )
    from hwqat.grids.scheme import Scheme

hookimpl = pluggy.HookimplMarker("hwqat")
hookspec = pluggy.HookspecMarker("hwqat")(firstresult=True)


@hookspec
def hwqat_backend_info() -> BackendInfo:
    """Name the backend, without importing the vendor's libraries. Required."""


@hookspec
def hwqat_probe() -> Probe:
    """Look for devices. Import the vendor's libraries here, and no earlier. Required."""


@hookspec
def hwqat_capabilities(device: torch.device) -> Capabilities:
    """Say what the device can do. Default: fp32 only."""


@hookspec
def hwqat_memory_stats(device: torch.device) -> MemoryStats:
    """Report the device's memory. Default: nothing is reported."""


@hookspec
def hwqat_reset_peak_memory(device: torch.device) -> None:
    """Reset the peaks of `hwqat_memory_stats` to the current use. Default: nothing is done."""


@hookspec
def hwqat_release_memory(device: torch.device, keep: int) -> None:
    """Give back the memory that the allocator has cached. This is called between stages, and if the memory is
    the host's also between layers and blocks, but never during training. While the process holds no more than
    `keep` bytes, nothing needs to be given back. Default: nothing is done."""


@hookspec
def hwqat_fused_optimizer(optimizer: str, dtype: torch.dtype, device: torch.device) -> bool:
    """Say whether torch's `adamw`, `adam` or `sgd` runs with `fused=True` at this dtype. Default: no."""


@hookspec
def hwqat_adam_kernel(dtype: torch.dtype, device: torch.device) -> AdamKernel | None:
    """Offer an in-place Adam step for low-bit moments and bf16 weights, as `hwqat/kernels/adam.py` defines
    it. It takes a weight, its gradient, two `Moment`s and an `AdamStep`. All tensors are contiguous. Default:
    torchao's step where inductor can compile it, and otherwise the reference."""


@hookspec
def hwqat_dist_backend(cpu_offload: bool) -> str | None:
    """Name the process-group backend. With `cpu_offload` it must take host tensors. Default: one device."""


@hookspec
def hwqat_quant_kernels(
    scheme: Scheme, in_features: int, out_features: int, dtype: torch.dtype, device: torch.device
) -> QuantKernels | None:
    """Offer kernels for a linear layer that computes in `dtype`. Default: the reference kernels."""


@hookspec
def hwqat_model_kernels(dtype: torch.dtype, device: torch.device) -> ModelKernels | None:
    """Offer kernels for norms, attention, the loss and decoding. Default: the model's own code runs."""


@hookspec
def hwqat_solver_kernels(device: torch.device) -> SolverKernels | None:
    """Offer kernels for calibration's Gram products, scale search and column loop. Default: the reference."""


@hookspec
def hwqat_matmul(dtype: torch.dtype, device: torch.device) -> Matmul | None:
    """Offer a faster `a @ b` for 2-D tensors, either of which may be transposed. Default: `torch.mm`."""


@hookspec
def hwqat_int16_matmul(device: torch.device) -> Matmul | None:
    """Offer a faster `a @ b` for fp32 tensors that rounds its operands to 16-bit integers. A result may be
    off by a ten-thousandth of its row's length times its column's. `dtype=auto` takes it unless bf16 is
    fast. Default: none."""


@hookspec
def hwqat_profiler_activities() -> list[Any]:
    """List what to trace, in the terms of `hwqat_profiler`. Default: the CPU."""


@hookspec
def hwqat_profiler() -> Any:
    """Return the module that has `profile` and `schedule`. Default: `torch.profiler`."""


@hookspec
def hwqat_activate(device: torch.device, ranks: int) -> None:
    """Prepare the device for a run on this many ranks. Default: the torch device module's `set_device`."""


@hookspec
def hwqat_synchronize(device: torch.device) -> None:
    """Wait for the device's queued work. Default: the torch device module's `synchronize`."""


@hookspec
def hwqat_rng_state(device: torch.device) -> torch.Tensor:
    """Return the state of the device's random generator. Default: the torch device module's."""


@hookspec
def hwqat_set_rng_state(device: torch.device, state: torch.Tensor) -> None:
    """Restore what `hwqat_rng_state` returned. Default: the torch device module's."""
