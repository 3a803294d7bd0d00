"""The values that hooks return."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from hwqat.grids.residuals import Levels, ResidualSums
    from hwqat.grids.tensors import QuantizedActivations, QuantizedWeight
    from hwqat.grids.vector_codebook import VectorCodebook

API_VERSION = 1

Matmul: TypeAlias = Callable[["torch.Tensor", "torch.Tensor"], "torch.Tensor"]
TensorFunction: TypeAlias = Callable[["torch.Tensor"], "torch.Tensor"]
DecoderStep: TypeAlias = Callable[["Tensor", "Tensor", "Tensor", Sequence["Tensor"], int], "Tensor"]
AdamKernel: TypeAlias = Callable[["Tensor", "Tensor", "Moment", "Moment", "AdamStep"], None]
AddProducts: TypeAlias = Callable[["Tensor", "Tensor | None", "Tensor", "Tensor"], None]
RoundColumns: TypeAlias = Callable[
    ["Tensor", "Tensor", "Tensor", "Tensor", "Tensor | None", "Levels"], "Tensor"
]
RoundVectors: TypeAlias = Callable[
    ["Tensor", "Tensor", "Tensor | None", "VectorCodebook"], tuple["Tensor", "Tensor"]
]


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """A backend's identity."""

    name: str
    """What users pass to `--device`. It equals the name of the entry point."""
    device_type: str
    """The type of its `torch.device`."""
    api_version: int
    """The plugin API that it was written for. Write a literal number, so that upgrades cannot change it."""
    priority: int = 0
    """`--device auto` takes the usable backend with the highest priority. cpu has 10."""
    install_hint: str = ""
    """How to get it working, shown when its probe names no remedy."""


@dataclass(frozen=True, kw_only=True)
class Probe:
    """What a backend found on this machine. It is usable if it found a device."""

    devices: tuple[str, ...] = ()
    """The name of each device, by index."""
    reason: str = ""
    """What is missing, if no device was found."""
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
    """Memory that no process holds. A run plans to fit in this plus its own, or else in `total`."""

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
    """The dtypes that give correct results."""
    fast_dtypes: tuple[str, ...] = ("fp32",)
    """The dtypes that run at full speed. `dtype=auto` chooses bf16 only if it is listed here."""
    compile_backend: str | None = None
    """The `backend` for `torch.compile`, or None to run eagerly."""
    pinned_memory: bool = False
    """Whether host memory can be pinned, for copies that do not block."""
    streams: bool = False
    """Whether the torch device module has working streams and events."""
    cholesky: bool = False
    """Whether `cholesky_ex` and `solve_triangular` work on the device. If not, they run on the host."""
    shares_host_memory: bool = False
    """Whether the device's memory is the host's. Both then count against one limit, and nothing is
    offloaded."""


@dataclass(frozen=True, kw_only=True)
class QuantKernels:
    """Kernels that give the reference's results, for one scheme, layer shape and compute dtype.

    Each is optional. Inputs are contiguous, 2-D, not empty and on the device, and must not be
    modified. Outputs have the compute dtype, unless they are codes or the field says otherwise.
    """

    name: str
    """The name that the plan shows."""
    fake_quantize_weight: object = None
    """Not called. Offer `quantize_weight` and `dequantize` instead."""
    fake_quantize_on_grid: object = None
    """Not called. Offer `quantize_on_grid` and `dequantize` instead."""
    fake_quantize_activations: object = None
    """Not called. Offer `quantize_activations` and `dequantize` instead."""
    packed_linear: Callable[[QuantizedWeight], TensorFunction] | None = None
    """Pack a weight, and return a function that maps (tokens, in) to (tokens, out), without a bias. The
    function quantizes its input if the scheme has `activations`. If it is a module, hwqat may move its
    tensors from the host's memory to a mapped file."""
    note: str = ""
    """A line for the plan, such as why a kernel is missing."""
    quantize_weight: Callable[[Tensor], QuantizedWeight] | None = None
    """Quantize an (out, in) weight of fp32 or the compute dtype, with each group's scale from its range."""
    quantize_on_grid: Callable[[Tensor, Tensor, Tensor], QuantizedWeight] | None = None
    """Quantize a weight of a symmetric scheme with given fp32 (out, groups) `steps` and `scales`. The codes
    are `clamp(round(weight * (1 / steps)))`. Steps and scales may be negative. Float codes are the nearest of
    their format, and FP8 divides by its steps."""
    quantize_activations: Callable[[Tensor], QuantizedActivations] | None = None
    """Quantize (tokens, in) activations of fp32 or the compute dtype."""
    dequantize: Callable[[QuantizedWeight | QuantizedActivations], Tensor] | None = None
    """Expand quantized weights or activations to their values."""
    integer_product: Callable[[QuantizedActivations, QuantizedWeight], Tensor] | None = None
    """Multiply the activations by the transposed weight, applying each group's scale to an exact sum."""
    scale_gradient: Callable[[Tensor, QuantizedWeight], Tensor] | None = None
    """Given a weight's gradient (in fp32 or the compute dtype) and the weight, return each group's sum of
    `gradient * weight / scale`, in fp32."""
    input_gradient: Callable[[Tensor, QuantizedWeight], Tensor] | None = None
    """Multiply a (tokens, out) gradient by the weight, without expanding the weight first."""
    weight_gradient: Callable[[Tensor, QuantizedActivations], Tensor] | None = None
    """Multiply the transpose of a (tokens, out) gradient by the activations, and return fp32."""
    int8_input_gradient: Callable[[Tensor, QuantizedWeight, Tensor], Tensor] | None = None
    """For `quant.backward=int8`. It must match the function of the same name in `hwqat.plugin`."""
    int8_weight_gradient: Callable[[Tensor, QuantizedActivations, Tensor], Tensor] | None = None
    """For `quant.backward=int8`. It must match the function of the same name, and return fp32."""
    variants: tuple[QuantKernels, ...] = ()
    """Kernels for other hardware that can also run here. Only the conformance check uses them."""
    quantize_with_offsets: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """For schemes with float offsets. Given a weight and fp32 (out, groups) `steps` and `zeros`, return the
    uint8 codes `clamp(round(weight * (1 / steps) + zeros))`."""
    fake_quantize_blocks: Callable[[Tensor, int], Tensor] | None = None
    """For `target=llama.cpp`. Round each block of the given size to 255 evenly spaced values."""
    storable_scales: TensorFunction | None = None
    """Round fp32 (out, groups) scales to the nearest that the scheme can save, and return fp32. This pays for
    llama.cpp's blocks of 256, whose scales are multiples of one unit."""
    storable_offsets: Callable[[Tensor, Tensor], Tensor] | None = None
    """Given storable `scales` and `zeros`, round the offsets `-zeros * scales` likewise."""
    fake_quantize_groups: Callable[[Tensor, Tensor | None], Tensor] | None = None
    """For schemes with `input_groups`. Round activations of fp32 or the compute dtype as the function of the
    same name in `hwqat.plugin` does, given NVFP4's stored scale as one fp32 value on the device, or None."""
    rounded_gradient: Callable[[Tensor, QuantizedWeight | QuantizedActivations], Tensor] | None = None
    """Multiply a gradient, which may be transposed, by the weight or the activations. It rounds as
    `ModelKernels.int8_matmul` does and serves the same gradients, but does not expand the codes first."""


@dataclass(frozen=True, kw_only=True)
class ModelKernels:
    """Kernels for the parts of a model that are not quantized, for one compute dtype.

    Each is optional, and `hwqat/kernels/reference.py` defines it. Inputs are on the device and not empty, but
    need not be contiguous. The first four must be differentiable, and keep their input's dtype.
    """

    name: str
    """The name that the plan shows."""
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] | None = None
    """Take x, a weight and an epsilon. The two tensors are both fp32 or both of the compute dtype."""
    swiglu: Callable[[Tensor, Tensor], Tensor] | None = None
    """`silu(gate) * up`."""
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """Rotate each value of a (rows, heads, length, size) tensor with the value half a head away. The cosines
    and sines have the shape (rows or 1, length, size), and need no gradient."""
    attention: Callable[[Tensor, Tensor, Tensor, float], Tensor] | None = None
    """Compute causal attention from (rows, heads, length, size) queries, keys and values, and a scale. Query
    heads may share a key head. Without gradients, a single query may attend to all keys. Beside an int16
    matmul, those may be bf16."""
    token_losses: Callable[[Tensor, Tensor, Tensor | None, float], tuple[Tensor, Tensor]] | None = None
    """Take (tokens, vocabulary) logits, which may be overwritten, targets, any teacher's logits and the KL's
    share. Return the summed label loss and KL as an fp32 pair, and their mix's gradient for the logits."""
    decoder: Callable[[Decoder], DecoderStep | None] | None = None
    """Return a function that decodes one token, or None to decline. It receives the token's embedding, its
    rotary cosines and sines, each block's keys and values as (heads, capacity, size), and its position. It
    stores the token's keys and values, and returns the logits."""
    variants: tuple[ModelKernels, ...] = ()
    """As in `QuantKernels`."""
    int8_linear: Callable[[Tensor], TensorFunction] | None = None
    """Pack an (out, in) float weight, and return a faster function for its product with (tokens, in) inputs,
    as `packed_linear` does. Either may be transposed, and both may be rounded to 8 bits, in groups of at most
    128. It writes `self` text and measures sensitivity, except under `dtype=fp32`."""
    int8_matmul: Matmul | None = None
    """Compute `a @ b` of the compute dtype, with the same rounding. It serves calibration and computes the
    gradients of `quant.backward=auto`, except under `dtype=fp32`. Offer it only where it is the faster."""


@dataclass(frozen=True, kw_only=True)
class SolverKernels:
    """Kernels for calibration. Each is optional, and `hwqat/kernels/solver.py` has its reference.

    Tensors are contiguous, not empty, on the device, and fp32 unless the field says otherwise. A grid comes
    as `levels`, a rising tuple of at most 256 values, so one kernel serves every scalar scheme.
    """

    name: str
    """The name that the plan shows."""
    add_products: AddProducts | None = None
    """Given (m, n) `sums`, (tokens, m) `a`, (tokens, n) `b` and (tokens,) `weights` of at least 0, add
    `a.T @ diag(weights) @ b` to the sums. If `a` is None it stands for `b`, and only the lower triangle is
    read afterwards. `a` and `b` are both fp32 or both of the compute dtype. The sums only steer choices, so
    the kernel may round its operands to 8 bits, if a Gram matrix stays positive semi-definite. It is not
    used under `dtype=fp32`."""
    residual_sums: ResidualSums | None = None
    """The scale search. Given (rows, groups, size) weights, their (matrices, groups, size) importance,
    (candidates, rows, groups) scales and any zeros, `levels` and `fit`, return each group's weighted sums."""
    round_columns: RoundColumns | None = None
    """The column loop of GPTQ, for a batch of matrices and up to 128 of their inputs. It takes `target`,
    `moved`, `feed`, `scales`, any `zeros` and `levels`. It updates `moved`, and returns the errors."""
    round_vectors: RoundVectors | None = None
    """Rounding to a codebook of vectors. Given (batch, size, count) `groups` of 16 or 32 weights in units of
    their scales, their (batch, size) `importance`, any (batch, size, size) `feed` and a `VectorCodebook`,
    return the codes, and each group's weighted squared error."""
    variants: tuple[SolverKernels, ...] = ()
    """As in `QuantKernels`."""


@dataclass(frozen=True, kw_only=True)
class Projection:
    """A linear layer of a `Decoder`."""

    weight: Tensor | TensorFunction
    """An (out, in) float tensor, or a function that the backend's `packed_linear` returned."""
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
    """The weight of a norm that is applied to each head before the rotary embedding."""
    key_norm: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A model of Llama's shape, after its embedding."""

    blocks: tuple[DecoderBlock, ...]
    norm: Tensor
    head: Projection
    head_size: int
    """The size of an attention head."""
    eps: float
    """The epsilon of every norm."""


@dataclass(frozen=True)
class Moment:
    """One of Adam's two running means, for a whole weight."""

    codes: Tensor
    """uint8 codes. If `scales` is None, these are the values themselves, in the weight's dtype."""
    scales: Tensor | None = None
    """One fp32 scale for each block of 128 or 256 values: its largest magnitude over the largest level."""
    levels: tuple[float, ...] = ()
    """The value of each code. Rounding takes the nearest level, and the first on a tie. With 256 levels a
    code is a byte. With 16, two codes share a byte, and the first is in the high half."""


@dataclass(frozen=True, kw_only=True)
class AdamStep:
    """The settings of one step, under torch's names."""

    number: int
    """The step's number, counted from 1."""
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decoupled: bool
    """Whether the decay is AdamW's, or is added to the gradient."""
