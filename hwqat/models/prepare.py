"""Putting QAT layers in the place of a model's own."""

from peft.tuners import lora
from torch import nn

from hwqat.kernels.layer_kernels import KernelChooser, LayerKernels
from hwqat.layers.qat_linear import QatLinear, QatLora
from hwqat.layers.qat_weights import shadow
from hwqat.targets.assigning import Assignment


def prepare_qat(model: nn.Module, assignment: Assignment, chooser: KernelChooser) -> None:
    for name, scheme in assignment.linear.items():
        layer = model.get_submodule(name)
        model.set_submodule(
            name, QatLinear(layer, chooser.choose(scheme, *layer.get_parameter("weight").shape))
        )
        parent = model.get_submodule(name.rpartition(".")[0])
        if isinstance(parent, lora.Linear):
            parent.__class__ = QatLora
    shadowed: dict[str, dict[str, LayerKernels]] = {}
    for key, scheme in (assignment.vocabulary | assignment.experts).items():
        name, _, attribute = key.rpartition(".")
        shadowed.setdefault(name, {})[attribute] = chooser.choose(
            scheme, *model.get_parameter(key).shape[-2:]
        )
    for name, rounding in shadowed.items():
        shadow(model.get_submodule(name), rounding)
