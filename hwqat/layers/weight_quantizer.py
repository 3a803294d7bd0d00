"""The base of the modules that round weights in training. It holds each weight's quantization parameters."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.grids.tensors import QuantizedWeight, QuantParams
from hwqat.kernels.layer_kernels import LayerKernels


class Rounding(nn.Module):
    """A module that rounds something, unless `set_quantization` has turned that off."""

    enabled = True


class WeightQuantizer(Rounding):
    """After `add_params` a weight has `steps`, and perhaps `zero_points`, for calibration to fill.

    They are parameters, so that they are sharded and saved like the weight. Without them, each pass takes
    the scales from the weight's range. A scheme that stores a scale for its inputs has an `input_scale` too.
    """

    def __init__(self, by_weight: dict[str, LayerKernels], positive_scales: bool = False) -> None:
        """Take the kernels of each weight, under the name of its parameter."""
        super().__init__()
        self.by_weight = by_weight
        self.positive_scales = positive_scales

    def add_params(self, name: str, device: torch.device) -> None:
        grid, (height, width) = self.by_weight[name].grid, self.by_weight[name].layout.rows_shape
        example = grid.params_by_range(torch.zeros(1, width, device="cpu"))
        for key, part in stored_params(name, example).items():
            setattr(self, key, nn.Parameter(torch.ones(height, part.shape[1], device=device), False))
        if grid.stores_input_scale:
            setattr(self, _key(name, "input_scale"), nn.Parameter(torch.ones(1, device=device), False))

    def stored_input_scale(self, name: str = "weight") -> Tensor | None:
        return self._parameters.get(_key(name, "input_scale"))

    def params(self, name: str = "weight") -> QuantParams | None:
        steps, zero_points = (getattr(self, _key(name, part), None) for part in ("steps", "zero_points"))
        if steps is None:
            return None
        return QuantParams(steps, steps, zero_points).map(lambda part: part.detach().float())

    @torch.no_grad()
    def set_params(self, name: str, params: QuantParams, rows: slice = slice(None)) -> None:
        for key, value in stored_params(name, params).items():
            getattr(self, key)[rows] = value

    def quantized(self, weight: Tensor, name: str = "weight") -> QuantizedWeight:
        """Return the codes and scales that a pass computes with, given the weight with any adapter merged."""
        kernels = self.by_weight[name]
        return kernels.grid.encode_by_rows(kernels.layout.to_rows(weight), self.params(name))


def stored_params(name: str, params: QuantParams) -> dict[str, Tensor]:
    """Return the values that stand for a weight's `params`, by the names of a quantizer's parameters."""
    parts = {"steps": params.scales, "zero_points": params.zero_points}
    return {_key(name, part): value for part, value in parts.items() if value is not None}


def params_among(tensors: Mapping[str, Tensor], quantizer: str, name: str) -> QuantParams:
    """Return a weight's parameters from a model's tensors, given its quantizer's name and its own."""
    steps = tensors[f"{quantizer}.{_key(name, 'steps')}"]
    return QuantParams(steps, steps, tensors.get(f"{quantizer}.{_key(name, 'zero_points')}"))


def _key(name: str, part: str) -> str:
    return part if name == "weight" else f"{name}_{part}"


def quantizer_of(module: nn.Module) -> WeightQuantizer | None:
    """Return what rounds the module's own weights: the module itself, its child, or nothing."""
    return module if isinstance(module, WeightQuantizer) else getattr(module, "weight_rounding", None)


def quantized_weights(model: nn.Module) -> Iterator[tuple[Any, str, WeightQuantizer]]:
    """Yield each rounded weight's module, the name of its parameter, and its quantizer."""
    for module in model.modules():
        if quantizer := quantizer_of(module):
            yield from ((module, name, quantizer) for name in quantizer.by_weight if hasattr(module, name))


def set_quantization(model: nn.Module, enabled: bool) -> None:
    for module in model.modules():
        if isinstance(module, Rounding):
            module.enabled = enabled
