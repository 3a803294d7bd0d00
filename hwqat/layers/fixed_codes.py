"""`quant.learn=scales`: layers that keep their codes packed and fixed, and have no float weight."""

from typing import Any

import torch
from torch import Tensor, nn

from hwqat.grids.tensors import QuantizedWeight, QuantParams
from hwqat.kernels.layer_kernels import LayerKernels, Operand
from hwqat.layers.lora import Adapter
from hwqat.layers.relative_scales import RelativeScalesLinear
from hwqat.layers.replacing import as_subclass
from hwqat.layers.shardable_bytes import as_bytes, as_floats


class FixedCodesLinear(RelativeScalesLinear):
    """Its `codes` are blank until calibration, or a checkpoint, fills them."""

    codes: nn.Parameter
    _bytes_a_row: int

    @classmethod
    def of(cls, layer: RelativeScalesLinear) -> "FixedCodesLinear":
        """`layer` has a fit, and is used up."""
        (height, width), grid, device = (
            layer.turn(layer.weight).shape,
            layer.kernels.grid,
            layer.weight.device,
        )
        row = grid.pack(grid.encode(torch.zeros(1, width, device="cpu")).codes)
        del layer.weight
        fixed = as_subclass(layer, cls)
        fixed.codes = nn.Parameter(torch.zeros(height, as_floats(row).shape[1], device=device), False)
        fixed.scales.requires_grad_(grid.learns_scales)
        fixed._bytes_a_row = row.shape[1]
        return fixed

    def packed(self, weight: Tensor, fit: QuantParams | None) -> Tensor:
        """The `codes` for that weight."""
        return as_floats(self.kernels.grid.pack(self.kernels.grid.encode(self.turn(weight), fit).codes))

    def __getattr__(self, name: str) -> Any:
        if name == "weight":  # for saving, and for the few models whose own code looks at it
            return self.turn(self.quantized(self.codes).dequantize(torch.float32))
        return super().__getattr__(name)

    @property
    def stored(self) -> Tensor:
        return self.codes

    def quantized(self, weight: Tensor) -> QuantizedWeight:
        grid, fit = self.kernels.grid, self.fit()
        assert fit is not None
        width = self.out_features if self.kernels.transposed else self.in_features
        return grid.with_params(grid.unpack(as_bytes(self.codes, self._bytes_a_row), width), fit)

    def encoded(
        self,
        weight: Tensor,
        adapter: Adapter | None,
        kernels: LayerKernels,
        again: bool,
        learnt: Tensor | None = None,
    ) -> Operand:
        return self.quantized(weight)


def fix_codes(model: nn.Module) -> None:
    """Of every layer that calibration will reach. Then only scales, norms and biases are trained."""
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.requires_grad and parameter.ndim < 2)
    for name, module in list(model.named_modules()):
        if isinstance(module, RelativeScalesLinear) and module.spacing is not None:
            model.set_submodule(name, FixedCodesLinear.of(module))
