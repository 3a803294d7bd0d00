"""Layers that keep their codes packed and fixed and have no float weight, for `quant.learn`."""

from typing import Any

import torch
from torch import Tensor, nn

from hwqat.grids.tensors import QuantizedWeight, QuantParams
from hwqat.layers.qat_linear import QatLinear
from hwqat.layers.qat_weights import WeightRounding
from hwqat.layers.replacing import as_subclass
from hwqat.layers.shardable_bytes import as_bytes, as_floats


class FixedCodesLinear(QatLinear):
    """A linear layer with packed `codes`, which are blank until calibration or a checkpoint fills them."""

    codes: nn.Parameter
    _bytes_a_row: int

    @classmethod
    def of(cls, layer: QatLinear) -> "FixedCodesLinear":
        """Return the layer with packed codes in place of its weight. `layer` is used up."""
        (height, width), grid = layer.kernels.layout.rows_shape, layer.kernels.grid
        row = grid.pack(grid.encode(torch.zeros(1, width, device="cpu")).codes)
        del layer.weight
        fixed = as_subclass(layer, cls)
        fixed.codes = nn.Parameter(layer.steps.new_zeros(height, as_floats(row).shape[1]), False)
        fixed._bytes_a_row = row.shape[1]
        return fixed

    def packed(self, weight: Tensor, params: QuantParams) -> Tensor:
        """Return the value of `codes` for that weight."""
        grid = self.kernels.grid
        return as_floats(grid.pack(grid.encode_by_rows(self.kernels.layout.to_rows(weight), params).codes))

    def __getattr__(self, name: str) -> Any:
        if name == "weight":  # for saving, and for the few models whose own code looks at it
            return self.kernels.layout.from_rows(self.quantized(self.codes).dequantize(torch.float32))
        return super().__getattr__(name)

    @property
    def stored(self) -> Tensor:
        return self.codes

    def quantized(self, weight: Tensor, name: str = "weight") -> QuantizedWeight:
        grid, params, width = self.kernels.grid, self.params(), self.kernels.layout.rows_shape[1]
        assert params is not None
        return grid.with_params(grid.unpack(as_bytes(self.codes, self._bytes_a_row), width), params)

    def encoded(self, weight: Tensor, *_: Any, **__: Any) -> QuantizedWeight:
        return self.quantized(weight)


def fix_codes(model: nn.Module, learn: str) -> None:
    """Fix the codes of every layer that calibration reaches, and freeze what `learn` leaves out."""
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.requires_grad and parameter.ndim < 2 and learn != "gains")
    for name, module in list(model.named_modules()):
        if isinstance(module, QatLinear) and module.has_params:
            model.set_submodule(name, FixedCodesLinear.of(module))
        elif (
            isinstance(module, WeightRounding) and learn == "units"
        ):  # the others' checkpoints hold it unrounded
            module.is_bypassed = all(map(module.params, module.by_weight))
