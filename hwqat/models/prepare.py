"""Putting QAT layers in the place of a model's own, and giving them what calibration found."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hwqat.distributed.dtensors import keep_rows
from hwqat.grids.tensors import QuantParams
from hwqat.kernels.choosing import KernelChooser, Use
from hwqat.kernels.layer_kernels import LayerKernels
from hwqat.layers.cache_rounding import CacheRounding
from hwqat.layers.expert_inputs import round_expert_inputs
from hwqat.layers.fixed_codes import FixedCodesLinear
from hwqat.layers.lora import base_layer
from hwqat.layers.qat_linear import QatLinear, QatLora
from hwqat.layers.qat_weights import WeightRounding, weight_rounding
from hwqat.layers.replacing import as_subclass
from hwqat.layers.weight_quantizer import params_among
from hwqat.models.assignment import Assignment


@dataclass(frozen=True)
class QuantPlan:
    """How a model is quantized, as the plan settled it."""

    assignment: Assignment
    calibration_tokens: int = 0
    """If this is 0 there is no calibration, and each pass rounds to nearest."""
    positive_scales: bool = False
    use: Use = "training"
    least_tokens: int = 0
    """With fewer that differ, calibration fits the data and not the layers."""
    smooths_head: bool = True
    """Whether calibration may move factors between the last norm and the head."""


def prepare_model(
    model: nn.Module,
    plan: QuantPlan,
    chooser: KernelChooser,
    prefix: str = "",
    params_on: torch.device | None = None,
) -> None:
    """Make the model round its weights in each pass. Any LoRA adapters must be there already.

    With a `prefix`, `model` is only the part of that name. Quantization parameters lie with their weights,
    unless `params_on` names another device.
    """
    assignment, structure = plan.assignment, plan.assignment.structure
    by_module: dict[str, dict[str, LayerKernels]] = {}
    for key, scheme in assignment.schemes.items():
        if key.startswith(prefix):
            name, _, attribute = key.rpartition(".")
            activations = assignment.activations.get(scheme) if structure.rounds_input(name) else None
            kernels = chooser.for_layer(scheme, structure.layout(key), plan.use, activations)
            by_module.setdefault(name, {})[attribute] = kernels
    for name, by_weight in by_module.items():
        module = model.get_submodule(inner := f"{name}.".removeprefix(prefix)[:-1])
        owner = base_layer(module)
        if name not in structure.linear:
            quantizer: QatLinear | WeightRounding = WeightRounding(owner, by_weight, plan.positive_scales)
            if name not in structure.embeddings and any(one.activations for one in by_weight.values()):
                round_expert_inputs(owner)
        elif owner is module:
            quantizer = QatLinear(owner, by_weight["weight"], plan.positive_scales)
            model.set_submodule(inner, quantizer)
        else:
            module.base_layer = quantizer = QatLinear(owner, by_weight["weight"], plan.positive_scales)
            model.set_submodule(inner, as_subclass(module, QatLora))
        if plan.calibration_tokens and (name in structure.embeddings or structure.is_in_block(name)):
            for attribute in by_weight:
                quantizer.add_params(attribute, params_on or getattr(owner, attribute).device)
    cache = assignment.kv_cache
    for name in cache.layers if cache else ():
        if cache and name.startswith(prefix):
            attention = model.get_submodule(name.removeprefix(prefix))
            is_calibrated, device = plan.calibration_tokens > 0, next(attention.parameters()).device
            ones = torch.ones(2, cache.heads, device=(params_on or device) if is_calibrated else device)
            scales = nn.Parameter(ones, False) if is_calibrated else ones
            CacheRounding(attention, scales, cache.head_size, chooser)


def learn_scales(model: nn.Module, learn: str = "weights") -> None:
    """Make the scales trainable in each calibrated linear layer that is trained or has fixed codes."""
    for layer in (one for one in model.modules() if isinstance(one, QatLinear) and one.has_params):
        if isinstance(layer, FixedCodesLinear) or layer.weight.requires_grad:
            layer.learn_scales(learn)


@torch.no_grad()
def load_calibration(model: nn.Module, tensors: Mapping[str, Tensor], adopt: bool = False) -> None:
    """Give a prepared model calibration's tensors, which go by the keys of a model without adapters.

    The model may be sharded. With `adopt` it takes the tensors themselves, and can then only be saved.
    """
    for key, value in tensors.items():
        name, _, attribute = key.rpartition(".")
        module = base_layer(model.get_submodule(name))
        rounding = weight_rounding(module)
        if attribute == "weight" and isinstance(module, FixedCodesLinear):
            attribute, value = "codes", module.packed(value, params_among(tensors, name, attribute))
        elif rounding and rounding.is_bypassed and attribute in rounding.by_weight:
            params = params_among(tensors, f"{name}.weight_rounding", attribute)
            value = _rounded(value, rounding.by_weight[attribute], params)
        if adopt:
            setattr(module, attribute, nn.Parameter(value, False))
        else:
            keep_rows(getattr(module, attribute), value)


def _rounded(weight: Tensor, kernels: LayerKernels, params: QuantParams) -> Tensor:
    encoded = kernels.grid.encode_by_rows(kernels.layout.to_rows(weight), params)
    return kernels.layout.from_rows(encoded.dequantize(torch.float32))
