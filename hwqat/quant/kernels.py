"""Choosing each layer's kernels: the backend's where they match the reference, else the reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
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
        expand = expander(weight, self.scheme.weight_bits)
        return lambda x: self.matmul(self.activations(x), expand().dequantize(self.dtype).T)


def expander(weight: QuantizedWeight, bits: int) -> Callable[[], QuantizedWeight]:
    """Hold `weight` at its real size, and return a function that gives it back."""
    if bits == 8:
        return lambda: weight
    words, shape, scales = pack_to_int32(weight.codes, bits), weight.codes.shape, weight.scales
    return lambda: QuantizedWeight(unpack_from_int32(words, bits, shape), scales)


class KernelChooser:
    """Asks the backend once for each layer shape, and writes the outcome in the plan."""

    def __init__(self, plan: Plan, scheme: Scheme, native: bool = True) -> None:
        self.scheme = scheme
        self._plan = plan
        self._native = native
        self._chosen: dict[tuple[int, int], LayerKernels] = {}
        self._names: set[str] = set()

    def choose(self, out_features: int, in_features: int) -> LayerKernels:
        shape = out_features, in_features
        if shape not in self._chosen:
            native, dtype = self._checked_offer(*shape), self._plan.dtype
            self._chosen[shape] = LayerKernels(
                self.scheme,
                dtype,
                self._plan.matmul,
                native.fake_quantize_weight or self._bind(reference.fake_quantize_weight),
                native.fake_quantize_on_grid or self._bind(reference.fake_quantize_on_grid),
                native.fake_quantize_activations or self._bind(reference.fake_quantize_activations),
                native.packed_linear,
            )
            self._names.add(native.name)
            self._plan.decisions["kernels"] = ", ".join(sorted(self._names))
        return self._chosen[shape]

    def _bind(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return partial(function, scheme=self.scheme, dtype=self._plan.dtype)

    def _checked_offer(self, out_features: int, in_features: int) -> QuantKernels:
        plan = self._plan
        if not self._native:
            return QuantKernels(name="reference")
        offer = plan.backend.quant_kernels(self.scheme, in_features, out_features, plan.dtype)
        if offer is None:
            plan.note(
                f"{plan.backend.name} has no kernels for some {self.scheme.name} layers; the reference runs."
            )
            return QuantKernels(name="reference")
        if offer.note:
            plan.note(offer.note)
        return self_check(offer, self.scheme, out_features, in_features, plan)
