"""A CUDA or ROCm GPU's answers to the hooks. Synchronizing and the RNG are torch's defaults."""

import torch
from torch import cuda
from torch.profiler import ProfilerActivity

from hwqat.plugin import (
    BackendInfo,
    Capabilities,
    MemoryStats,
    Probe,
    QuantKernels,
    Scheme,
    SolverKernels,
    hookimpl,
)
from hwqat_cuda import int4
from hwqat_gpu import int8
from hwqat_gpu.dispatch import offer, solver_kernels


@hookimpl
def hwqat_backend_info() -> BackendInfo:
    hint = "Install a CUDA or ROCm build of torch: see https://pytorch.org/get-started/locally/"
    return BackendInfo(name="cuda", device_type="cuda", api_version=1, priority=100, install_hint=hint)


@hookimpl
def hwqat_probe() -> Probe:
    rocm = torch.version.hip
    if cuda.is_available():
        notes = (f"This is an AMD GPU, which the cuda backend runs through ROCm {rocm}.",) if rocm else ()
        return Probe(devices=tuple(map(cuda.get_device_name, range(cuda.device_count()))), notes=notes)
    if not (rocm or torch.version.cuda):
        return Probe(reason=f"torch {torch.__version__} is built without CUDA or ROCm")
    tool, mask = ("rocm-smi", "HIP_VISIBLE_DEVICES") if rocm else ("nvidia-smi", "CUDA_VISIBLE_DEVICES")
    return Probe(reason="torch finds no GPU", remedy=f"Check the driver with {tool}, and check {mask}.")


@hookimpl
def hwqat_capabilities(device: torch.device) -> Capabilities:
    from torch.utils._triton import has_triton  # inductor's own test of the package and the card

    dtypes = ("fp32", "bf16") if torch.version.hip or _is_ampere_or_later(device) else ("fp32",)
    return Capabilities(
        dtypes=dtypes,
        fast_dtypes=dtypes,
        compile_backend="inductor" if has_triton() else None,
        pinned_memory=True,
        streams=True,
        cholesky=True,
        shares_host_memory=bool(cuda.get_device_properties(device).is_integrated),
    )


@hookimpl
def hwqat_activate(device: torch.device) -> None:
    cuda.set_device(device)
    # cuDNN's attention builds a plan for each new row length, and most batches have one. Flash's needs none.
    torch.backends.cuda.enable_cudnn_sdp(False)


@hookimpl
def hwqat_memory_stats(device: torch.device) -> MemoryStats:
    free, total = cuda.mem_get_info(device)
    return MemoryStats.from_torch(cuda.memory_stats(device), total, free)


@hookimpl
def hwqat_reset_peak_memory(device: torch.device) -> None:
    cuda.reset_peak_memory_stats(device)


@hookimpl
def hwqat_release_memory() -> None:
    cuda.empty_cache()


@hookimpl
def hwqat_fused_optimizer(optimizer: str) -> bool:
    return optimizer in ("adamw", "adam", "sgd")


@hookimpl
def hwqat_dist_backend(cpu_offload: bool) -> str | None:
    # ROCm's RCCL goes by the same name.
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return None
    return "cuda:nccl,cpu:gloo" if cpu_offload else "nccl"


@hookimpl
def hwqat_quant_kernels(
    scheme: Scheme, in_features: int, out_features: int, dtype: torch.dtype, device: torch.device
) -> QuantKernels | None:
    packer, is_recent = None, _is_ampere_or_later(device)
    if is_recent and int4.fits(scheme, dtype):
        packer = int4.pack
    elif is_recent and int8.fits(scheme, in_features, out_features):
        packer = int8.pack
    return offer(scheme, in_features, dtype, packer, has_bf16=is_recent, has_int8=is_recent)


@hookimpl
def hwqat_solver_kernels(device: torch.device) -> SolverKernels | None:
    return solver_kernels(has_bf16=_is_ampere_or_later(device))


@hookimpl
def hwqat_profiler_activities() -> list[ProfilerActivity]:
    return [ProfilerActivity.CPU, ProfilerActivity.CUDA]


def _is_ampere_or_later(device: torch.device) -> bool:
    """Return whether the card has real bf16 and the int4 kernel. AMD cards report 9 or more."""
    return bool(cuda.get_device_properties(device).major >= 8)
