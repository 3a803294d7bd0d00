"""An Intel GPU's answers to the hooks. Activation, synchronizing and the RNG are torch's defaults."""

from importlib.metadata import distributions

import torch
from torch import xpu
from torch.profiler import ProfilerActivity

from hwqat.plugin import (
    BackendInfo,
    Capabilities,
    MemoryStats,
    Probe,
    QuantKernels,
    Scheme,
    SolverKernels,
    fused_step_works,
    hookimpl,
)
from hwqat_gpu import int8
from hwqat_gpu.dispatch import offer, solver_kernels
from hwqat_xpu import int4

IPEX = "intel-extension-for-pytorch"


@hookimpl
def hwqat_backend_info() -> BackendInfo:
    hint = "Install torch's XPU build: pip install torch --index-url https://download.pytorch.org/whl/xpu"
    return BackendInfo(name="xpu", device_type="xpu", api_version=1, priority=80, install_hint=hint)


@hookimpl
def hwqat_probe() -> Probe:
    # Only its metadata is read: importing it beside another version of torch can end the process.
    notes = tuple(
        f"{IPEX} {found.version} is installed but not used. It is archived, and torch's own XPU build "
        f"replaces it: pip uninstall {IPEX}"
        for found in distributions(name=IPEX)
    )
    if xpu.is_available():
        return Probe(devices=tuple(map(xpu.get_device_name, range(xpu.device_count()))), notes=notes)
    if not torch.version.xpu:
        return Probe(reason=f"torch {torch.__version__} is built without XPU support", notes=notes)
    remedy = "Install Intel's GPU driver, and check ZE_AFFINITY_MASK."
    return Probe(reason="torch finds no Intel GPU", remedy=remedy, notes=notes)


@hookimpl
def hwqat_capabilities(device: torch.device) -> Capabilities:
    from torch.utils._triton import has_triton  # inductor's own test of the package and the card

    card = xpu.get_device_properties(device)
    return Capabilities(
        dtypes=("fp32", "bf16"),
        fast_dtypes=("fp32", "bf16") if card.has_bfloat16_conversions else ("fp32",),
        compile_backend="inductor" if has_triton() else None,
        pinned_memory=True,
        streams=True,
        shares_host_memory=getattr(card, "is_integrated_gpu", False),  # not every build of torch says
    )


@hookimpl
def hwqat_memory_stats(device: torch.device) -> MemoryStats:
    # The total is not from mem_get_info, which raises on some Arc cards.
    return MemoryStats.from_torch(xpu.memory_stats(device), xpu.get_device_properties(device).total_memory)


@hookimpl
def hwqat_reset_peak_memory(device: torch.device) -> None:
    xpu.reset_peak_memory_stats(device)


@hookimpl
def hwqat_release_memory() -> None:
    xpu.empty_cache()


@hookimpl
def hwqat_fused_optimizer(optimizer: str, dtype: torch.dtype, device: torch.device) -> bool:
    # Tried and not assumed: a kernel that uses float64 inside fails on cards that lack it.
    return fused_step_works(optimizer, dtype, device)


@hookimpl
def hwqat_dist_backend(cpu_offload: bool) -> str | None:
    if not (torch.distributed.is_available() and torch.distributed.is_xccl_available()):
        return None
    return "xpu:xccl,cpu:gloo" if cpu_offload else "xccl"


@hookimpl
def hwqat_quant_kernels(
    scheme: Scheme, in_features: int, out_features: int, dtype: torch.dtype, device: torch.device
) -> QuantKernels | None:
    packer = None
    if int4.fits(scheme, dtype):
        packer = int4.pack
    elif int8.fits(scheme, in_features, out_features):
        packer = int8.pack
    return offer(scheme, in_features, dtype, packer, _has_bf16(device))


@hookimpl
def hwqat_solver_kernels(device: torch.device) -> SolverKernels | None:
    return solver_kernels(has_bf16=_has_bf16(device))


@hookimpl
def hwqat_profiler_activities() -> list[ProfilerActivity]:
    return [ProfilerActivity.CPU, ProfilerActivity.XPU]


def _has_bf16(device: torch.device) -> bool:
    return bool(xpu.get_device_properties(device).has_bfloat16_conversions)
