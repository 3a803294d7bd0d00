"""The values that hooks return."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from hwqat.grids.tensors import QuantizedActivations, QuantizedWeight

API_VERSION = 1

Matmul: TypeAlias = Callable[["torch.Tensor", "torch.Tensor"], "torch.Tensor"]
TensorFunction: TypeAlias = Callable[["torch.Tensor"], "torch.Tensor"]
DecoderStep: TypeAlias = Callable[["Tensor", "Tensor", "Tensor", Sequence["Tensor"], int], "Tensor"]
AdamKernel: TypeAlias = Callable[["Tensor", "Tensor", "Moment", "Moment", "AdamStep"], None]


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
    is_faulty: bool = False
    """Whether the vendor's software is installed but does not work. `--device auto` then says why."""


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
    free: int | None = None
    """What no process holds. A run plans to fit in this and its own, or else in `total`."""

    @classmethod
    def from_torch(cls, stats: Mapping[str, int], total: int, free: int | None = None) -> MemoryStats:
        """Read a torch device module's `memory_stats()`, which is empty until the device is first used."""
        kinds = "allocated", "reserved", "active"
        now = {kind: stats.get(f"{kind}_bytes.all.current", 0) for kind in kinds}
        peaks = {f"peak_{kind}": stats.get(f"{kind}_bytes.all.peak", 0) for kind in kinds}
        return cls(**now, **peaks, total=total, free=free)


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
    cholesky: bool = False
    """Whether `cholesky_ex` and `cholesky_solve` run on the device. If not, they run on the host."""


@dataclass(frozen=True, kw_only=True)
class QuantKernels:
    """Faster ways to the reference's results, for one scheme, layer shape and compute dtype.

    Each is optional. Inputs are contiguous, 2-D, not empty and on the device, and must be left as they
    are. Outputs have the compute dtype, unless they are codes or it is said otherwise.
    """

    name: str
    """For the plan."""
    fake_quantize_weight: object = None
    """Not called. Offer `quantize_weight` and `dequantize` instead."""
    fake_quantize_on_grid: object = None
    """Not called. Offer `quantize_on_grid` and `dequantize` instead."""
    fake_quantize_activations: object = None
    """Not called. Offer `quantize_activations` and `dequantize` instead."""
    packed_linear: Callable[[QuantizedWeight], TensorFunction] | None = None
    """Pack a weight, and return its layer: (tokens, in) of the compute dtype to (tokens, out), without
    bias. The layer quantizes its input if the scheme says so. If it is a module, hwqat may move its tensors
    from the host's memory to a mapped file."""
    note: str = ""
    """A line for the plan, such as why a kernel is missing."""
    quantize_weight: Callable[[Tensor], QuantizedWeight] | None = None
    """Quantize an (out, in) weight of fp32 or the compute dtype, with each group's scale from its range."""
    quantize_on_grid: Callable[[Tensor, Tensor, Tensor], QuantizedWeight] | None = None
    """Quantize a weight of a symmetric scheme with given fp32 (out, groups) `steps` and `scales`. The codes
    are `clamp(round(weight * (1 / steps)))`. Steps and scales may be negative."""
    quantize_activations: Callable[[Tensor], QuantizedActivations] | None = None
    """Quantize (tokens, in) activations of fp32 or the compute dtype."""
    dequantize: Callable[[QuantizedWeight | QuantizedActivations], Tensor] | None = None
    """From either kind of codes to their values."""
    integer_product: Callable[[QuantizedActivations, QuantizedWeight], Tensor] | None = None
    """The activations times the transposed weight, with each group's scale applied to an exact sum."""
    scale_gradient: Callable[[Tensor, QuantizedWeight], Tensor] | None = None
    """Of a weight's gradient, in fp32 or the compute dtype, and the weight: each group's sum of gradient
    times weight over scale, in fp32."""
    input_gradient: Callable[[Tensor, QuantizedWeight], Tensor] | None = None
    """A (tokens, out) gradient times the weight, without expanding that first."""
    weight_gradient: Callable[[Tensor, QuantizedActivations], Tensor] | None = None
    """The transpose of such a gradient times the activations, in fp32."""
    int8_input_gradient: Callable[[Tensor, QuantizedWeight, Tensor], Tensor] | None = None
    """For `quant.backward=int8`: what the function of this name gives for a gradient, a weight and noise."""
    int8_weight_gradient: Callable[[Tensor, QuantizedActivations, Tensor], Tensor] | None = None
    """Likewise, in fp32."""
    variants: tuple[QuantKernels, ...] = ()
    """What other hardware would be offered, as far as it runs here. Only the conformance suite uses them."""
    quantize_with_offsets: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """For a scheme with float offsets: of a weight, and fp32 (out, groups) `steps` and `zeros`, the uint8
    codes `clamp(round(weight * (1 / steps) + zeros))`."""
    fake_quantize_blocks: Callable[[Tensor, int], Tensor] | None = None
    """For `target=llama.cpp`: round activations to the 255 values that span each block of so many."""


@dataclass(frozen=True, kw_only=True)
class ModelKernels:
    """Faster ways through the parts of a model that are not quantized, for one compute dtype.

    Each is optional, and `hwqat/kernels/reference.py` defines it. Inputs are on the device and not empty, but
    need not be contiguous. The first four must be differentiable, and keep their input's dtype.
    """

    name: str
    """For the plan."""
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] | None = None
    """Of x, a weight and an epsilon. The two tensors are both fp32 or both of the compute dtype."""
    swiglu: Callable[[Tensor, Tensor], Tensor] | None = None
    """`silu(gate) * up`."""
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """Turn each value of (rows, heads, length, size) with the one half a head away, by cosines and sines of
    (rows or 1, length, size), which need no gradient."""
    attention: Callable[[Tensor, Tensor, Tensor, float], Tensor] | None = None
    """Causal attention, of (rows, heads, length, size) queries, keys and values, and a scale. Several query
    heads may share a key head. Without gradients there may also be one query, which sees all keys."""
    token_losses: Callable[[Tensor, Tensor, Tensor | None, float], tuple[Tensor, Tensor]] | None = None
    """Of (tokens, vocabulary) logits, which it may overwrite, the targets, any teacher's logits and the KL's
    share: the summed label loss and KL as an fp32 pair, and the logits' gradient of their mix."""
    decoder: Callable[[Decoder], DecoderStep | None] | None = None
    """Take a whole model, or decline with None. The step gets a token's embedding, its rotary cosines and
    sines, each block's keys and values as (heads, capacity, size), and its position. It writes its own keys
    and values there, and gives the logits."""
    variants: tuple[ModelKernels, ...] = ()
    """As in `QuantKernels`."""


@dataclass(frozen=True, kw_only=True)
class Projection:
    """A linear layer of a `Decoder`."""

    weight: Tensor | TensorFunction
    """(out, in) floats, or a layer such as the backend's `packed_linear` returned."""
    bias: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class DecoderBlock:
    """Rotary attention and then a SwiGLU MLP, each after an RMS norm and added to its input."""

    query: Projection
    key: Projection
    value: Projection
    output: Projection
    gate: Projection
    up: Projection
    down: Projection
    attention_norm: Tensor
    mlp_norm: Tensor
    query_norm: Tensor | None = None
    """Of each head, before it is rotated."""
    key_norm: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A model of Llama's shape, after its embedding."""

    blocks: tuple[DecoderBlock, ...]
    norm: Tensor
    head: Projection
    head_size: int
    """Of an attention head."""
    eps: float
    """Of every norm."""


@dataclass(frozen=True)
class Moment:
    """One of Adam's two running means, for a whole weight."""

    codes: Tensor
    """uint8, or without `scales` the values themselves, in the weight's dtype."""
    scales: Tensor | None = None
    """In fp32, one for each block of 128 or 256 neighbours: its largest magnitude over the largest level."""
    levels: tuple[float, ...] = ()
    """What each code stands for. A value takes the nearest, and of equal ones the first. With 256 a code is a
    byte. With 16 it is half of one, the high half first."""


@dataclass(frozen=True, kw_only=True)
class AdamStep:
    """The settings of one step, under torch's names."""

    number: int
    """Counted from 1."""
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decoupled: bool
    """Whether the decay is AdamW's, or is added to the gradient."""
