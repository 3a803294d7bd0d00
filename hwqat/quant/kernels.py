"""Choosing each layer's kernels: the backend's where they match the reference, else the reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from torch import Tensor

from hwqat.backend.answers import Matmul, QuantKernels, TensorFunction
from hwqat.backend.plan import Plan
from hwqat.quant import reference
from hwqat.quant.reference import QuantizedWeight
from hwqat.quant.schemes import Scheme
from hwqat.quant.self_check import self_check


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

    def __init__(self, plan: Plan, native: bool = True) -> None:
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
            )
            self._names.add(native.name)
            self._plan.decisions["kernels"] = ", ".join(sorted(self._names))
        return self._chosen[layer]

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
        return self_check(offer, scheme, out_features, in_features, plan)
