"""Putting QAT layers in the place of a model's own."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from hwqat.budget.choices import Budget
from hwqat.grids.scheme import Scheme
from hwqat.kernels.choosing import KernelChooser, Use
from hwqat.kernels.layer_kernels import LayerKernels
from hwqat.layers.lora import base_layer
from hwqat.layers.qat_linear import QatLinear, QatLora
from hwqat.layers.qat_weights import WeightRounding
from hwqat.layers.replacing import as_subclass
from hwqat.models.assignment import Assignment


@dataclass(frozen=True)
class QuantPlan:
    """How a model is quantized, as the plan settled it."""

    assignment: Assignment
    calibration_tokens: int = 0
    """0: there is no calibration, and each pass rounds to nearest."""
    positive_scales: bool = False
    use: Use = "training"
    input_blocks: Mapping[Scheme, int] = field(default_factory=dict)
    """Where the runtime rounds a linear layer's input in blocks, their size."""
    budget: Budget | None = None
    """With one, the assignment is only settled once the weights have been studied."""


def prepare_model(
    model: nn.Module,
    plan: QuantPlan,
    chooser: KernelChooser,
    kind: type[QatLinear] = QatLinear,
    fits_all: bool = False,
    fits_on: str | None = None,
) -> None:
    """In place. Any LoRA adapters must be there already.

    `fits_all`: tables and experts get a fit too. `fits_on`: a device other than the weights'.
    """
    structure = plan.assignment.structure
    others: dict[str, dict[str, LayerKernels]] = {}
    for key, scheme in plan.assignment.schemes.items():
        name, _, attribute = key.rpartition(".")
        shape = torch.Size([structure.shapes[key].numel() // structure.width(key), structure.width(key)])
        kernels = chooser.for_layer(scheme, shape, plan.use, structure.groups_outputs(name))
        if structure.role(key) != "linear":
            others.setdefault(name, {})[attribute] = kernels
            continue
        module = model.get_submodule(name)
        kernels = replace(kernels, input_block=plan.input_blocks.get(scheme, 0))
        layer = kind(base_layer(module), kernels, key in structure.turned)
        if plan.calibration_tokens and structure.is_in_block(name):
            layer.add_fit(plan.positive_scales, fits_on)
        if base_layer(module) is module:
            model.set_submodule(name, layer)
        else:
            module.base_layer = layer
            model.set_submodule(name, as_subclass(module, QatLora))
    for name, by_attribute in others.items():
        transposed = [one for one in by_attribute if f"{name}.{one}" in structure.transposed_experts]
        rounding = WeightRounding(owner := model.get_submodule(name), by_attribute, transposed)
        for attribute in by_attribute if fits_all and plan.calibration_tokens else ():
            if name in structure.embeddings or structure.is_in_block(name):
                rounding.add_fit(attribute, owner.get_parameter(attribute), plan.positive_scales, fits_on)
