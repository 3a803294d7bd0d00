"""Giving a prepared model's modules what calibration made for them."""

from collections.abc import Mapping

from torch import Tensor, nn

from hwqat.distributed.dtensors import keep_rows
from hwqat.grids.tensors import QuantParams
from hwqat.layers.qat_linear import QatLinear


def put_values(module: nn.Module, values: Mapping[str, Tensor], adopt: bool) -> None:
    """By the names of its parameters. With `adopt` it takes the very tensors, which cannot be trained."""
    rest = dict(values)
    if isinstance(module, QatLinear) and not adopt:
        module.set_fit(QuantParams(rest.pop("spacing"), rest.pop("scales"), rest.pop("zero_points", None)))
    for attribute, value in rest.items():
        if adopt:
            setattr(module, attribute, nn.Parameter(value, False))
        else:
            keep_rows(getattr(module, attribute), value)
