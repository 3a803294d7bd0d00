"""The CPU's answers to the hooks."""

import os
import platform
import shutil
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hwqat.plugin import (
    BackendInfo,
    Capabilities,
    MemoryStats,
    ModelKernels,
    Probe,
    QuantKernels,
    Scheme,
    SolverKernels,
    hookimpl,
    thread_count,
)
from hwqat_cpu import dispatch, memory
from hwqat_cpu.adam import adam_step
from hwqat_cpu.library import allowed_instruction_sets, has_feature, libraries


@hookimpl
def hwqat_backend_info() -> BackendInfo:
    return BackendInfo(name="cpu", device_type="cpu", api_version=1, priority=10)


@hookimpl
def hwqat_probe() -> Probe:
    try:
        allowed_instruction_sets()
    except ValueError as error:
        return Probe(reason=str(error), remedy="Correct or unset the variable.")
    threads = thread_count(torch.get_num_threads())
    return Probe(devices=(f"{_cpu_name()} ({threads} thread{'s' if threads > 1 else ''})",))


@hookimpl
def hwqat_capabilities() -> Capabilities:
    # Without these instructions bf16 is emulated, at a third of fp32's speed.
    has_bf16 = has_feature("avx512_bf16") or has_feature("amx_bf16")
    return Capabilities(
        dtypes=("fp32", "bf16"),
        fast_dtypes=("fp32", "bf16") if has_bf16 else ("fp32",),
        compile_backend="inductor" if shutil.which(os.environ.get("CXX", "g++")) else None,
        shares_host_memory=True,
    )


@hookimpl
def hwqat_activate(ranks: int) -> None:
    memory.keep_freed_memory() if ranks == 1 else memory.return_large_tensors()


@hookimpl
def hwqat_memory_stats() -> MemoryStats:
    return memory.stats()


@hookimpl
def hwqat_reset_peak_memory() -> None:
    memory.reset_peak()


@hookimpl
def hwqat_release_memory(keep: int) -> None:
    memory.release(keep)


@hookimpl
def hwqat_fused_optimizer(optimizer: str, dtype: torch.dtype) -> bool:
    # In bf16, torch 2.13's fused SGD updates only the weights that are left over after its last whole vector.
    return optimizer in ("adamw", "adam") or (optimizer == "sgd" and dtype == torch.float32)


@hookimpl
def hwqat_adam_kernel() -> Callable[..., None] | None:
    return partial(adam_step, libraries()[-1]) if libraries() else None


@hookimpl
def hwqat_dist_backend() -> str | None:
    return "gloo" if torch.distributed.is_available() and torch.distributed.is_gloo_available() else None


@hookimpl
def hwqat_quant_kernels(scheme: Scheme, in_features: int, dtype: torch.dtype) -> QuantKernels | None:
    return dispatch.quant_kernels(scheme, in_features, dtype, hwqat_matmul(dtype) or torch.mm)


@hookimpl
def hwqat_model_kernels(dtype: torch.dtype) -> ModelKernels | None:
    return dispatch.model_kernels(dtype)


@hookimpl
def hwqat_matmul(dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor] | None:
    # The choice goes by name and not by a timing, because matmuls round differently and a run must be
    # repeatable.
    return dispatch.amd_matmul() if "AMD" in _cpu_name() and dtype == torch.float32 else None


@hookimpl
def hwqat_int16_matmul() -> Callable[[Tensor, Tensor], Tensor] | None:
    return dispatch.int16_matmul(hwqat_matmul(torch.float32) or torch.mm)


@hookimpl
def hwqat_solver_kernels() -> SolverKernels | None:
    return dispatch.solver_kernels()


def _cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
