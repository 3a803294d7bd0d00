"""An Apple GPU's answers to the hooks.

It is one device, since Gloo takes no tensors of it. torch's profiler has no activity for it, and traces the
host. inductor's Metal backend calls itself an early prototype, so nothing is compiled.
"""

import os
import sys
from functools import partial

import psutil
import torch
from torch import accelerator, mps
from torch.backends import mps as metal

from hwqat.plugin import (
    BackendInfo,
    Capabilities,
    MemoryStats,
    Probe,
    QuantKernels,
    Scheme,
    fused_step_works,
    hookimpl,
)
from hwqat_mps import int4

FALLBACK = "PYTORCH_ENABLE_MPS_FALLBACK"


@hookimpl
def hwqat_backend_info() -> BackendInfo:
    hint = "It needs a Mac with Apple silicon, macOS 14 or later, and an arm64 build of Python."
    return BackendInfo(name="mps", device_type="mps", api_version=1, priority=70, install_hint=hint)


@hookimpl
def hwqat_probe() -> Probe:
    if metal.is_available():
        note = f"{FALLBACK} is set, so any operator that the GPU lacks runs on the CPU, slowly."
        notes = () if os.environ.get(FALLBACK, "0") == "0" else (note,)
        return Probe(devices=(metal.get_name(),), notes=notes)
    if sys.platform != "darwin":
        return Probe(reason="this is not a Mac")
    if not metal.is_built():
        return Probe(reason=f"torch {torch.__version__} is built without MPS support")
    return Probe(reason="torch finds no GPU that it can use on this version of macOS")


@hookimpl
def hwqat_capabilities() -> Capabilities:
    dtypes = ("fp32", "bf16") if metal.is_macos_or_newer(14, 0) else ("fp32",)
    emulates_bf16 = bool({"M1", "M2"} & set(metal.get_name().split()))
    # No Cholesky: the kernel wants another layout than LAPACK, and the host's has the same memory anyway.
    fast = ("fp32",) if emulates_bf16 else dtypes
    return Capabilities(dtypes=dtypes, fast_dtypes=fast, shares_host_memory=True)


@hookimpl
def hwqat_activate() -> None:
    """Do nothing, since `torch.mps` has no `set_device`."""


@hookimpl
def hwqat_synchronize() -> None:
    mps.synchronize()  # which, unlike the others', takes no device


@hookimpl
def hwqat_memory_stats() -> MemoryStats:
    """Return the statistics. The memory is the host's too, so what other programs hold is not free."""
    total, reserved = mps.recommended_max_memory(), mps.driver_allocated_memory()
    return MemoryStats(
        allocated=mps.current_allocated_memory(),
        reserved=reserved,
        peak_allocated=_peak(),
        total=total,
        free=max(0, min(total - reserved, psutil.virtual_memory().available)),
    )


@hookimpl
def hwqat_reset_peak_memory() -> None:
    if _peak() is not None:
        accelerator.reset_peak_memory_stats(0)


@hookimpl
def hwqat_release_memory() -> None:
    mps.empty_cache()  # what the allocator keeps, the host's stages cannot have


@hookimpl
def hwqat_fused_optimizer(optimizer: str, dtype: torch.dtype, device: torch.device) -> bool:
    # Tried and not assumed: torch documents these kernels only for fp32 and fp16.
    return fused_step_works(optimizer, dtype, device)


@hookimpl
def hwqat_quant_kernels(scheme: Scheme, dtype: torch.dtype) -> QuantKernels | None:
    if not int4.fits(scheme, dtype):
        return None
    return QuantKernels(name="packed int4", packed_linear=partial(int4.pack, scheme=scheme, dtype=dtype))


def _peak() -> int | None:
    """Return the peak allocation, or None where torch's allocator keeps no statistics."""
    try:
        peak: int | None = accelerator.memory_stats(0).get("allocated_bytes.all.peak")
    except RuntimeError:
        return None
    return peak
