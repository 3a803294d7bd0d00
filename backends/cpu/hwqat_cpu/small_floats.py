"""The kernels of `small_floats.c`, for the schemes whose codes are FP4 or FP8."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hwqat.plugin import QuantizedActivations, QuantizedWeight, Scheme
from hwqat_cpu.library import Library, floating, require
from hwqat_cpu.packed import PackedLayer
from hwqat_cpu.quantize import Quantizer

SCHEMES = "fp8", "fp8-block", "nvfp4", "nvfp4-w4a4", "mxfp4", "mxfp4-w4a4"
# The number of each format of `Scheme.input_groups` in the C, and its least scale.
FORMATS = {"nvfp4": (0, 0.0), "mxfp4": (1, 2.0**-126), "fp8": (2, 1 / (448 * 512))}
BY_TOKEN = 2, 2.0**-23


@dataclass(frozen=True)
class SmallFloats:
    library: Library
    scheme: Scheme
    dtype: torch.dtype

    def on_grid(self, weight: Tensor, steps: Tensor, scales: Tensor) -> QuantizedWeight:
        weight, codes = floating(weight), torch.empty(weight.shape, dtype=torch.bfloat16)
        self._by_group("round_to_floats", weight, codes, steps, weight.dtype)
        return QuantizedWeight(codes, scales.to(self.scheme.scale_dtype))

    def dequantize(self, coded: QuantizedWeight | QuantizedActivations) -> Tensor:
        require(coded.codes.dtype == torch.bfloat16, "bf16 codes")
        out = torch.empty(coded.codes.shape, dtype=self.dtype)
        self._by_group("dequantize_floats", coded.codes, out, coded.scales.float(), self.dtype)
        return out

    def fake_groups(self, x: Tensor, stored: Tensor | None) -> Tensor:
        size = self.scheme.group_size or 0
        require(x.shape[-1] % size == 0, f"a width that groups of {size} divide")
        require(stored is None or (stored.dtype, stored.numel()) == (torch.float32, 1), "one fp32 scale")
        out = torch.empty(x.shape, dtype=self.dtype)
        self._inputs(x, out, stored, None, size, *FORMATS[str(self.scheme.input_groups)])
        return out

    def activations(self, x: Tensor) -> QuantizedActivations:
        codes, scales = (
            torch.empty(x.shape, dtype=torch.bfloat16),
            torch.empty(len(x), 1, dtype=torch.float32),
        )
        self._inputs(x, codes, None, scales, x.shape[1], *BY_TOKEN)
        return QuantizedActivations(codes, scales, torch.zeros_like(scales))

    def packed_fp4(
        self, weight: QuantizedWeight, matmul: Callable[[Tensor, Tensor], Tensor], always_packed: bool
    ) -> PackedLayer:
        """Pack FP4 codes as a table of integers, which they are once they are doubled."""
        doubled = QuantizedWeight((2 * weight.codes).to(torch.int8), weight.scales / 2)
        quantizer = Quantizer(self.library, replace(self.scheme, codes="table"), self.dtype)
        return PackedLayer(doubled, quantizer, matmul, always_packed)

    def _by_group(self, name: str, given: Tensor, out: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
        groups = scales.numel()
        require(scales.dtype == torch.float32 and out.numel() % groups == 0, "an fp32 scale for each group")
        self.library.call(
            name, given, out, scales, groups, out.numel() // groups, self.scheme.weight_bits, dtype
        )

    def _inputs(
        self,
        x: Tensor,
        out: Tensor,
        stored: Tensor | None,
        scales: Tensor | None,
        size: int,
        kind: int,
        least: float,
    ) -> None:
        x = floating(x)
        form = least, x.numel() // size, size, kind, x.dtype, out.dtype
        self.library.call("round_float_inputs", x, out, stored, scales, *form)
