"""An Ascend NPU's answers to the hooks. Activation, synchronizing and the RNG are torch's defaults."""

from importlib import import_module
from typing import Any

import torch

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
from hwqat_npu import installation


@hookimpl
def hwqat_backend_info() -> BackendInfo:
    hint = "Check the driver with npu-smi info, and check ASCEND_RT_VISIBLE_DEVICES."
    return BackendInfo(name="npu", device_type="npu", api_version=1, priority=90, install_hint=hint)


@hookimpl
def hwqat_probe() -> Probe:
    if fault := installation.fault():
        return fault
    npu = _torch_npu().npu
    if not npu.is_available():
        return Probe(reason="torch_npu finds no NPU")
    return Probe(devices=tuple(map(npu.get_device_name, range(npu.device_count()))))


@hookimpl
def hwqat_capabilities() -> Capabilities:
    dtypes = ("fp32", "bf16") if _torch_npu().npu.is_bf16_supported() else ("fp32",)
    # No compile backend: each of torch_npu's needs a further package, TorchAir or Triton-Ascend.
    return Capabilities(dtypes=dtypes, fast_dtypes=dtypes, pinned_memory=True, streams=True)


@hookimpl
def hwqat_memory_stats(device: torch.device) -> MemoryStats:
    npu = _torch_npu().npu
    return MemoryStats.from_torch(npu.memory_stats(device), npu.get_device_properties(device).total_memory)


@hookimpl
def hwqat_reset_peak_memory(device: torch.device) -> None:
    _torch_npu().npu.reset_peak_memory_stats(device)


@hookimpl
def hwqat_release_memory() -> None:
    _torch_npu().npu.empty_cache()


@hookimpl
def hwqat_fused_optimizer(optimizer: str, dtype: torch.dtype, device: torch.device) -> bool:
    # Tried and not assumed: torch_npu declares these kernels, but they fail on some installations.
    return fused_step_works(optimizer, dtype, device)


@hookimpl
def hwqat_dist_backend(cpu_offload: bool) -> str | None:
    if not (torch.distributed.is_available() and _torch_npu().distributed.is_hccl_available()):
        return None
    return "npu:hccl,cpu:gloo" if cpu_offload else "hccl"


@hookimpl
def hwqat_quant_kernels(
    scheme: Scheme, in_features: int, out_features: int, dtype: torch.dtype
) -> QuantKernels | None:
    from hwqat_npu import packed

    return packed.kernels(scheme, in_features, out_features, dtype)


@hookimpl
def hwqat_profiler_activities() -> list[Any]:
    activity = _torch_npu().profiler.ProfilerActivity  # a type of its own, not torch's
    return [activity.CPU, activity.NPU]


@hookimpl
def hwqat_profiler() -> Any:
    return _torch_npu().profiler


def _torch_npu() -> Any:
    return import_module("torch_npu")
