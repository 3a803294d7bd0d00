"""Quantized layers, written in the operators that ExecuTorch and its XNNPACK backend know."""

import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401  # defines the embedding operators
import torch
import torchao.quantization  # noqa: F401  # defines torch.ops.torchao
from torch import Tensor, nn

from hwqat.grids.grid import MIN_SCALE
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import grid_of
from hwqat.grids.tensors import QuantizedWeight

FOUR_BITS = "w4a8", "w4a16"


def stored_codes(weight: QuantizedWeight, scheme: Scheme) -> Tensor:
    """Return the codes as XNNPACK stores them. At 4 bits they are raised by 8, low nibble first."""
    if scheme.name not in FOUR_BITS:
        return weight.codes.contiguous()
    raised = (weight.codes + 8).to(torch.uint8)
    return raised[:, ::2] | raised[:, 1::2] << 4


class DelegatedLinear(nn.Module):
    """The pattern that XNNPACK takes as one product of int8 inputs and integer weights."""

    def __init__(self, weight: QuantizedWeight, scheme: Scheme, bias: nn.Parameter | None) -> None:
        super().__init__()
        # The backend serializes a tensor's whole storage, so none may be a view.
        self.codes = nn.Buffer(weight.codes.clone(memory_format=torch.contiguous_format))
        self.scales = nn.Buffer(weight.scales.float().clone(memory_format=torch.contiguous_format))
        self.zero_points = nn.Buffer(torch.zeros_like(self.scales, dtype=torch.int8))
        self.bias = bias
        self._scheme = scheme

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer to a (1, tokens, in) input."""
        if grid_of(self._scheme).rounds_activations:
            return self._product(x, self.bias)
        # XNNPACK always rounds the input to int8. So it gets one that is on its grid already, and in a
        # second row what that lacks. The two together carry 16 bits.
        span = x.amax(-1, keepdim=True).clamp(min=0) - x.amin(-1, keepdim=True).clamp(max=0)
        step = (span / 255).clamp(min=MIN_SCALE)
        coarse = (x / step).round() * step
        both = self._product(torch.cat([coarse, x - coarse]), None)
        total = both[:1] + both[1:]
        return total if self.bias is None else total + self.bias

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        token, group = (1, 1, x.shape[-1]), (1, x.shape[-1] // self.scales.shape[1])
        int8, half = (torch.int8, -128, 127), 1 << self._scheme.weight_bits - 1
        # torchao's own functions switch the grad mode, and torch.export's time is quadratic in such switches.
        ao = torch.ops.torchao
        grid = ao.choose_qparams_affine(x, "ASYMMETRIC", token, *int8, MIN_SCALE, torch.float32, torch.int8)
        x = ao.dequantize_affine(ao.quantize_affine(x, token, *grid, *int8), token, *grid, *int8)
        stored = self.scales, self.zero_points
        weight = ao.dequantize_affine(self.codes, group, *stored, torch.int8, -half, half - 1)
        return nn.functional.linear(x, weight, bias)


class QuantizedEmbedding(nn.Module):
    """An embedding with the very bytes of a head that is tied to it, so the file needs them only once."""

    def __init__(self, weight: QuantizedWeight, scheme: Scheme, factor: Tensor | None) -> None:
        """Hold the codes, and the `factor` that the family multiplies its embeddings by."""
        super().__init__()
        self.table = nn.Buffer(stored_codes(weight, scheme))
        self.scales = nn.Buffer(weight.scales.float().contiguous())
        self.factor = None if factor is None else float(factor)

    def forward(self, ids: Tensor) -> Tensor:
        """Look up the (1, tokens) `ids`."""
        operators = torch.ops.quantized_decomposed
        if self.table.dtype == torch.int8:
            rows: Tensor = operators.embedding_byte(self.table, self.scales, None, -128, 127, ids)
        else:  # this operator reads the high nibble first
            rows = operators.embedding_4bit(self.table, self.scales, None, -8, 7, ids)
            rows = rows.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        return rows if self.factor is None else rows * self.factor
