"""The layers of `packed.c`. `packed.h` describes their layout."""

from collections.abc import Callable
from ctypes import c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from hwqat.plugin import QuantizedWeight
from hwqat_cpu.library import TYPES, require, structure
from hwqat_cpu.quantize import Quantizer

TILE = 16
FEW_TOKENS = 4  # with more, float inputs are quicker through a matmul with the expanded weight

Layer = structure(
    **dict.fromkeys(("words", "scales"), c_void_p),
    **dict.fromkeys(("rows", "width", "group", "bits", "activations", "scale_type"), c_int64),
)


class PackedLayer(torch.nn.Module):
    """A module, so that hwqat can find its buffers and move them to a file."""

    def __init__(
        self,
        weight: QuantizedWeight,
        quantizer: Quantizer,
        matmul: Callable[[Tensor, Tensor], Tensor],
        always_packed: bool,
    ) -> None:
        super().__init__()
        scheme, (rows, width) = quantizer.scheme, weight.codes.shape
        scales = weight.scales if weight.scales.itemsize == 2 else weight.scales.float()
        padding = 0, 0, 0, -rows % TILE
        codes, scales = (torch.nn.functional.pad(part, padding) for part in (weight.codes, scales))
        bits = 8 if scheme.weight_bits > 4 or scheme.codes != "int" else 4
        if bits == 8:
            octets = codes.view(torch.uint8) ^ 128
        else:
            halves = (codes + 8).view(torch.uint8).view(len(codes), -1, 2, 4)
            octets = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
        words = octets.contiguous().view(torch.int32)
        self.words, self.scales = (
            torch.nn.Buffer(part.view(-1, TILE, part.shape[1]).mT.contiguous(), persistent=False)
            for part in (words, scales)
        )
        activations = (None, "symmetric", "asymmetric").index(scheme.activations)
        self._sizes = rows, width, width // scales.shape[1], bits, activations
        self._quantizer = quantizer
        self._matmul = matmul
        self._always_packed = always_packed

    @property
    def layer(self) -> Any:
        """The C struct, which points to the buffers where they lie now."""
        return Layer(self.words.data_ptr(), self.scales.data_ptr(), *self._sizes, TYPES[self.scales.dtype])

    def forward(self, x: Tensor) -> Tensor:
        (tokens, width), layer, quantizer = x.shape, self.layer, self._quantizer
        require((width, x.dtype) == (layer.width, quantizer.dtype), "rows of the layer's width and dtype")
        if tokens > FEW_TOKENS and not self._always_packed:
            weight = x.new_empty(width, layer.rows)
            quantizer.library.call("packed_expand", layer, weight, x.dtype)
            return self._matmul(quantizer.fake_activations(x) if layer.activations else x, weight)
        out = x.new_empty(tokens, layer.rows)
        quantizer.library.call("packed_product", layer, x, out, tokens, x.dtype)
        return out
