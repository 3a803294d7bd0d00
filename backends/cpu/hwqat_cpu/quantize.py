"""The kernels of `quantize.c` and `grids.c`: from floats to codes, and back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hwqat.plugin import QuantizedActivations, QuantizedWeight, Scheme
from hwqat_cpu.library import Library, floating, require

IQ4_VALUES = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113


@dataclass(frozen=True)
class Quantizer:
    library: Library
    scheme: Scheme
    dtype: torch.dtype

    def weight(self, weight: Tensor) -> QuantizedWeight:
        rows, width = weight.shape
        scales = torch.empty(rows, width // (self.scheme.group_size or width), dtype=torch.float32)
        return QuantizedWeight(self._codes(weight, None, None, scales), scales.to(self.scheme.scale_dtype))

    def on_grid(self, weight: Tensor, steps: Tensor, scales: Tensor) -> QuantizedWeight:
        return QuantizedWeight(self._codes(weight, steps, scales, None), scales.to(self.scheme.scale_dtype))

    def on_codebook(self, weight: Tensor, steps: Tensor, scales: Tensor) -> QuantizedWeight:
        weight, codebook = floating(weight), torch.tensor(IQ4_VALUES, dtype=torch.int8)
        codes = torch.empty_like(weight, dtype=torch.int8)
        sizes = _wide_groups(codes, steps)
        self.library.call("round_to_table", weight, codes, steps, codebook, *sizes, weight.dtype)
        return QuantizedWeight(codes, scales.to(self.scheme.scale_dtype))

    def with_offsets(self, weight: Tensor, steps: Tensor, zeros: Tensor) -> Tensor:
        weight, top = floating(weight), 2**self.scheme.weight_bits - 1
        codes = torch.empty_like(weight, dtype=torch.uint8)
        sizes = _wide_groups(codes, steps, zeros)
        self.library.call("round_with_offsets", weight, codes, steps, zeros, top, *sizes, weight.dtype)
        return codes

    def fake_blocks(self, x: Tensor, size: int) -> Tensor:
        require(size % 16 == 0 and x.shape[-1] % size == 0, "whole blocks, which 16 divides")
        x, out = floating(x), torch.empty(x.shape, dtype=self.dtype)
        self.library.call("round_blocks", x, out, x.numel() // size, size, x.dtype, self.dtype)
        return out

    def fake_activations(self, x: Tensor) -> Tensor:
        return self._activations(x, self.dtype, None, None)

    def activations(self, x: Tensor) -> QuantizedActivations:
        scales, zero_points = (torch.empty(len(x), 1, dtype=torch.float32) for _ in range(2))
        codes = self._activations(x, torch.int8, scales, zero_points)
        return QuantizedActivations(codes, scales, zero_points)

    def dequantize(self, coded: QuantizedWeight | QuantizedActivations) -> Tensor:
        codes, scales = coded.codes, coded.scales.float()
        zeros = None if coded.zero_points is None else coded.zero_points.float()
        out = torch.empty(codes.shape, dtype=self.dtype)
        if isinstance(coded, QuantizedWeight) and coded.offsets is not None:
            parts = codes, scales, coded.offsets.float()
            self.library.call("dequantize_with_offsets", *parts, out, *_wide_groups(*parts), self.dtype)
        else:
            self.library.call("dequantize", codes, scales, zeros, out, *_groups(codes, scales), self.dtype)
        return out

    def scale_gradient(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        require(grad.shape == weight.codes.shape, "a gradient of the weight's shape")
        grad, out = floating(grad), torch.empty(weight.scales.shape, dtype=torch.float32)
        if weight.offsets is not None:
            parts = weight.codes, weight.scales.float(), weight.offsets.float()
            sizes = _wide_groups(*parts)
            self.library.call("scale_gradient_with_offsets", grad, *parts, out, *sizes, grad.dtype)
        else:
            sizes = _groups(weight.codes, out)
            self.library.call("scale_gradient", grad, weight.codes, out, *sizes, grad.dtype)
        return out

    def _codes(
        self, weight: Tensor, steps: Tensor | None, scales: Tensor | None, found: Tensor | None
    ) -> Tensor:
        """Return the codes under `steps` and `scales`, or else by range, with the scales put in `found`."""
        weight, scheme = floating(weight), self.scheme
        size = scheme.group_size or weight.shape[-1]
        require(weight.shape[-1] % size == 0, f"a width that groups of {size} divide")
        out, groups = torch.empty_like(weight, dtype=torch.int8), weight.numel() // size
        for part in (steps, scales):
            fits = part is None or (part.dtype, part.numel()) == (torch.float32, groups)
            require(fits, "an fp32 step and scale for each group")
        form = weight.dtype, out.dtype, scheme.scale_dtype, scheme.weight_bits, False
        self.library.call("quantize", weight, out, steps, scales, found, None, groups, size, *form)
        return out

    def _activations(
        self, x: Tensor, dtype: torch.dtype, scales: Tensor | None, zeros: Tensor | None
    ) -> Tensor:
        x = floating(x)
        out = torch.empty_like(x, dtype=dtype)
        form = x.dtype, dtype, torch.float32, 8, self.scheme.activations == "asymmetric"
        sizes = x.shape[:-1].numel(), x.shape[-1]
        self.library.call("quantize", x, out, None, None, scales, zeros, *sizes, *form)
        return out


def _wide_groups(codes: Tensor, *by_group: Tensor) -> tuple[int, int]:
    """Return the number of groups and their size, checked for the kernels of `grids.c`."""
    count = by_group[0].numel()
    fits = all((part.dtype, part.numel()) == (torch.float32, count) for part in by_group)
    require(fits and codes.itemsize == 1 and codes.numel() % (16 * count) == 0, "groups that 16 divides")
    return count, codes.numel() // count


def _groups(codes: Tensor, scales: Tensor) -> tuple[int, int]:
    """Return the number of groups, and their size."""
    require(codes.dtype == torch.int8, "int8 codes")
    return scales.numel(), codes.numel() // max(1, scales.numel())
