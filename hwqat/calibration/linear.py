"""Rounding one prepared linear layer."""

from collections.abc import Callable

from torch import Tensor

from hwqat.calibration.gptq import InputStatistics, round_layer
from hwqat.grids.tensors import QuantParams
from hwqat.layers.qat_linear import QatLinear


def round_linear(
    layer: QatLinear, statistics: Callable[[QatLinear], InputStatistics] | None, outputs: Tensor | None
) -> tuple[Tensor, QuantParams]:
    kernels, signed = layer.kernels, not layer.positive_scales
    return round_layer(  # which frees the statistics early, if nothing else holds them
        layer.matrix,
        statistics(layer) if statistics else None,
        kernels.grid,
        signed,
        kernels.layout.groups_outputs,
        outputs,
    )


def switch_on(layer: QatLinear, weight: Tensor, params: QuantParams) -> None:
    layer.weight.copy_(layer.kernels.layout.from_rows(weight))
    layer.set_params("weight", params)
    layer.enabled = True
