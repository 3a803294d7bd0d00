"""Choosing each layer's kernels: the backend's where they match the reference, else the reference."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from torch import Tensor

from hwqat.backend.hook_results import Matmul, QuantKernels, TensorFunction
from hwqat.grids import reference
from hwqat.grids.reference import QuantizedActivations, QuantizedWeight
from hwqat.grids.schemes import Scheme
from hwqat.kernels import int8_gradients
from hwqat.kernels.device import Plan
from hwqat.kernels.layer_trials import FOR_INT8_BACKWARD, FOR_TRAINING, KERNELS, self_check


@dataclass(frozen=True)
class CodeKernels:
    """For training from codes."""

    weight: Callable[[Tensor], QuantizedWeight]
    on_grid: Callable[[Tensor, Tensor, Tensor], QuantizedWeight]
    activations: Callable[[Tensor], QuantizedActivations]
    dequantize: Callable[[QuantizedWeight | QuantizedActivations], Tensor]
    scale_gradient: Callable[[Tensor, QuantizedWeight], Tensor]
    product: Callable[[QuantizedActivations, QuantizedWeight], Tensor] | None
    input_gradient: Callable[[Tensor, QuantizedWeight], Tensor] | None
    weight_gradient: Callable[[Tensor, QuantizedActivations], Tensor] | None
    """Without one of these three, the operands are expanded for a float matmul."""


@dataclass(frozen=True)
class LayerKernels:
    """A backend's `QuantKernels`, checked, with the reference in every gap."""

    scheme: Scheme
    dtype: torch.dtype
    matmul: Matmul
    weight: TensorFunction
    on_grid: Callable[[Tensor, Tensor, Tensor], Tensor]
    activations: TensorFunction
    packed_linear: Callable[[QuantizedWeight], TensorFunction] | None
    codes: CodeKernels | None
    """None where the backend has only kernels that round to floats."""

    def pack(self, weight: QuantizedWeight) -> TensorFunction:
        """A layer that keeps `weight` packed. Without a native one, each call expands it for a moment."""
        if self.packed_linear:
            return self.packed_linear(weight)
        expand = expander(weight, self.scheme)
        return lambda x: self.matmul(self.activations(x), expand().dequantize(self.dtype).T)


def expander(weight: QuantizedWeight, scheme: Scheme) -> Callable[[], QuantizedWeight]:
    """Hold the codes of `weight` at their real size, and return a function that gives it back."""
    bits, shape, scales, zero_points = (
        scheme.weight_bits,
        weight.codes.shape,
        weight.scales,
        weight.zero_points,
    )
    if scheme.codes == "int" and bits == 8:
        return lambda: weight
    if scheme.codes == "int":
        words = pack_to_int32(weight.codes, bits)
        return lambda: QuantizedWeight(unpack_from_int32(words, bits, shape), scales, zero_points)
    # Not every device has the small float dtypes, so a table says what each byte stands for.
    every_byte = torch.arange(256, dtype=torch.uint8).unsqueeze(1)
    if bits == 8:
        held = weight.codes.cpu().to(torch.float8_e4m3fn).view(torch.uint8)
        table = every_byte.view(torch.float8_e4m3fn).bfloat16()
    else:
        held, table = pack_fp4_to_uint8(weight.codes.cpu()), unpack_fp4_from_uint8(every_byte, 256, 2)
    held, table = held.to(scales.device), table.to(scales.device)
    return lambda: QuantizedWeight(table.index_select(0, held.flatten().int()).view(shape), scales)


class KernelChooser:
    """Asks the backend once for each scheme and layer shape, and writes the outcome in the plan."""

    def __init__(self, plan: Plan, native: bool = True, wanted: Collection[str] = FOR_TRAINING) -> None:
        """Only the `wanted` kernels are checked and used."""
        self._wanted = wanted
        self._plan = plan
        self._native = native
        self._chosen: dict[tuple[Scheme, int, int], LayerKernels] = {}
        self._names: set[str] = set()

    def choose(self, scheme: Scheme, out_features: int, in_features: int) -> LayerKernels:
        layer = scheme, out_features, in_features
        if layer not in self._chosen:
            native, dtype = self._checked_offer(*layer), self._plan.dtype

            def bind(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
                return partial(function, scheme=scheme, dtype=dtype)

            self._chosen[layer] = LayerKernels(
                scheme,
                dtype,
                self._plan.matmul,
                native.fake_quantize_weight or bind(reference.fake_quantize_weight),
                native.fake_quantize_on_grid or bind(reference.fake_quantize_on_grid),
                native.fake_quantize_activations or bind(reference.fake_quantize_activations),
                native.packed_linear,
                self._code_kernels(native, scheme),
            )
            self._names.add(native.name)
            self._plan.decisions["kernels"] = ", ".join(sorted(self._names))
        return self._chosen[layer]

    def _code_kernels(self, native: QuantKernels, scheme: Scheme) -> CodeKernels | None:
        plan = self._plan
        in_int8 = scheme.name in int8_gradients.SCHEMES and set(FOR_INT8_BACKWARD) <= set(self._wanted)
        rounds = (
            native.fake_quantize_weight or native.fake_quantize_on_grid or native.fake_quantize_activations
        )
        if rounds and not (native.dequantize or in_int8):
            return None
        both = self._in_int8(native, scheme) if in_int8 else (native.input_gradient, native.weight_gradient)
        return CodeKernels(
            native.quantize_weight or partial(reference.quantize_weight, scheme=scheme),
            native.quantize_on_grid
            or (lambda weight, *grid: reference.quantize_on_grid(weight, scheme, *grid)),
            native.quantize_activations or partial(reference.quantize_activations, scheme=scheme),
            native.dequantize or (lambda coded: coded.dequantize(plan.dtype)),
            native.scale_gradient or reference.scale_gradient,
            native.integer_product,
            *both,
        )

    def _in_int8(self, native: QuantKernels, scheme: Scheme) -> tuple[Any, Any]:
        """The input's gradient and the weight's. Checkpoints hold the state of their noise."""
        if not (native.int8_input_gradient and native.int8_weight_gradient):
            self._plan.note("No kernel here speeds up quant.backward=int8; it is imitated in float, slowly.")
        for_input = native.int8_input_gradient or partial(int8_gradients.int8_input_gradient, scheme=scheme)
        for_weight = native.int8_weight_gradient or int8_gradients.int8_weight_gradient

        def input_gradient(grad: Tensor, weight: QuantizedWeight) -> Tensor:
            noise = torch.rand(sum(grad.shape) + sum(weight.codes.shape), device=grad.device)
            return for_input(grad, weight, noise)

        def weight_gradient(grad: Tensor, x: QuantizedActivations) -> Tensor:
            return for_weight(grad, x, torch.rand(sum(grad.shape), device=grad.device))

        return input_gradient, weight_gradient

    def _checked_offer(self, scheme: Scheme, out_features: int, in_features: int) -> QuantKernels:
        plan = self._plan
        if not self._native:
            return QuantKernels(name="reference")
        offer = plan.backend.quant_kernels(scheme, in_features, out_features, plan.dtype)
        if offer is None:
            plan.note(
                f"{plan.backend.name} has no kernels for some {scheme.name} layers; the reference runs."
            )
            return QuantKernels(name="reference")
        if offer.note:
            plan.note(offer.note)
        unwanted: dict[str, Any] = {kernel: None for kernel in KERNELS if kernel not in self._wanted}
        return self_check(replace(offer, **unwanted), scheme, out_features, in_features, plan)
