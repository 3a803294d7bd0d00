"""The values that hooks return."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import torch

    from hwqat.quant.reference import QuantizedWeight

API_VERSION = 1

Matmul: TypeAlias = Callable[["torch.Tensor", "torch.Tensor"], "torch.Tensor"]
TensorFunction: TypeAlias = Callable[["torch.Tensor"], "torch.Tensor"]


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """Who a backend is."""

    name: str
    """What users pass to `--device`. It equals the name of the entry point."""
    device_type: str
    """The type of its `torch.device`."""
    api_version: int
    """The plugin API that it was written for. Write the number: it must not follow hwqat's upgrades."""
    priority: int = 0
    """`--device auto` takes the usable backend with the highest. cpu has 10, the accelerators more."""
    install_hint: str = ""
    """How to get it working, shown when its probe names no remedy."""


@dataclass(frozen=True, kw_only=True)
class Probe:
    """What a backend found on this machine. It is usable if it found a device."""

    devices: tuple[str, ...] = ()
    """The name of each device, by index."""
    reason: str = ""
    """What is missing, if there are none."""
    remedy: str = ""
    """What the user can do about it."""
    notes: tuple[str, ...] = ()
    """Anything else that the user should know. The plan repeats these."""


@dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """A device's memory, in bytes. None stands for unknown."""

    allocated: int | None = None
    reserved: int | None = None
    active: int | None = None
    peak_allocated: int | None = None
    peak_reserved: int | None = None
    peak_active: int | None = None
    total: int | None = None

    @classmethod
    def from_torch(cls, stats: Mapping[str, int], total: int) -> MemoryStats:
        """Read a torch device module's `memory_stats()`, which is empty until the device is first used."""
        kinds = "allocated", "reserved", "active"
        now = {kind: stats.get(f"{kind}_bytes.all.current", 0) for kind in kinds}
        peaks = {f"peak_{kind}": stats.get(f"{kind}_bytes.all.peak", 0) for kind in kinds}
        return cls(**now, **peaks, total=total)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a device can do. Dtypes go by their config names, `fp32` and `bf16`."""

    dtypes: tuple[str, ...] = ("fp32",)
    """Those that give right results."""
    fast_dtypes: tuple[str, ...] = ("fp32",)
    """Those that run at full speed. `dtype=auto` takes bf16 only from here."""
    compile_backend: str | None = None
    """The `backend` for `torch.compile`, or None to run eagerly."""
    pinned_memory: bool = False
    """Whether host memory can be pinned, for copies that do not block."""
    streams: bool = False
    """Whether the torch device module has working streams and events."""


@dataclass(frozen=True, kw_only=True)
class QuantKernels:
    """Faster ways to the reference's results, for one scheme, layer shape and compute dtype.

    Each is optional. Inputs are contiguous, 2-D, not empty and on the device, and must be left as they
    are. Outputs have the compute dtype.
    """

    name: str
    """For the plan."""
    fake_quantize_weight: TensorFunction | None = None
    """Quantize and dequantize an (out, in) weight of fp32 or the compute dtype."""
    fake_quantize_on_grid: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    """The same on a calibrated grid, for a symmetric scheme: of a weight, and fp32 (out, groups) `steps` and
    `scales`, give `clamp(round(weight * (1 / steps))) * scales`. Both may be negative."""
    fake_quantize_activations: TensorFunction | None = None
    """Quantize and dequantize (tokens, in) activations of fp32 or the compute dtype."""
    packed_linear: Callable[[QuantizedWeight], TensorFunction] | None = None
    """Pack a weight, and return its layer: (tokens, in) of the compute dtype to (tokens, out), without
    bias. The layer quantizes its input if the scheme says so."""
    note: str = ""
    """A line for the plan, such as why a kernel is missing."""
