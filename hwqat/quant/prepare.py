"""Putting QAT layers in the place of a model's own."""

from collections.abc import Sequence

from peft.tuners import lora
from torch import nn

from hwqat.quant.kernels import KernelChooser
from hwqat.quant.qat import QatLinear, QatLora
from hwqat.quant.selection import layers_to_quantize


def prepare_qat(model: nn.Module, chooser: KernelChooser, skip: Sequence[str]) -> None:
    for name, layer in layers_to_quantize(model, chooser.scheme, skip).items():
        model.set_submodule(name, QatLinear(layer, chooser.choose(*layer.get_parameter("weight").shape)))
        parent = model.get_submodule(name.rpartition(".")[0])
        if isinstance(parent, lora.Linear):
            parent.__class__ = QatLora
