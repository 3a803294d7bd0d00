"""How a run's model is made: a source, and the transforms that a recipe applies to it in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from hwqat.config.schema import Lora, Quantization
from hwqat.errors import UserError
from hwqat.grids.schemes import make_scheme
from hwqat.kernels import int8_gradients
from hwqat.kernels.device import Plan
from hwqat.kernels.layer_kernels import KernelChooser
from hwqat.kernels.layer_trials import FOR_TRAINING, KERNELS
from hwqat.layers.fused import use_kernels
from hwqat.layers.packed import FrozenLinear
from hwqat.models.prediction import LanguageModel
from hwqat.models.prepare import prepare_qat
from hwqat.models.source import ModelSource
from hwqat.models.structure import check_patterns, is_transposed, linear_layers, matches
from hwqat.targets.assigning import assign
from hwqat.train.fsdp import Sharding

Transform = Callable[[Any], None]


@dataclass(frozen=True)
class Blueprint:
    source: ModelSource
    dtype: torch.dtype
    """Of the weights as they are loaded."""
    transforms: Sequence[Transform] = ()

    def rehearse(self) -> Any:
        """The model without weights. Whatever a transform refuses, it refuses here."""
        return self.transform(self.source.skeleton().to(self.dtype))

    def transform(self, model: Any) -> Any:
        for transform in self.transforms:
            transform(model)
        return model

    def build(
        self, plan: Plan, sharding: Sharding | None = None, prepare: Transform = lambda model: None
    ) -> LanguageModel:
        """On the plan's device, or sharded. `prepare` comes last before either."""
        # In the stored dtype the weights stay mapped from their files, so a rank reads only its own rows.
        model = self.transform(self.source.load_float(self.source.dtype if sharding else self.dtype))
        use_kernels(model, plan)
        prepare(model)
        if sharding:
            sharding.scatter(model, {name: p.dtype for name, p in self.rehearse().named_parameters()})
        else:
            model.to(plan.device)
        return LanguageModel(model, plan)


def freeze(model: nn.Module) -> None:
    model.requires_grad_(False).eval()


def remove_dropout(model: nn.Module) -> None:
    """For objectives that compare the model with itself, where dropout would be a difference."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)


def quantizing(config: Quantization, source: ModelSource, plan: Plan) -> Transform:
    in_int8 = getattr(config, "backward", None) == "int8"
    chooser = KernelChooser(plan, config.kernels == "auto", KERNELS if in_int8 else FOR_TRAINING)

    def quantize(model: Any) -> None:
        assignment = assign(model, config, source.dtype)
        plan.decisions["scheme"] = str(assignment)
        if in_int8:
            count = sum(scheme.name in int8_gradients.SCHEMES for scheme in assignment.linear.values())
            if not count:
                raise UserError(
                    f"quant.backward=int8 needs layers in {' or '.join(int8_gradients.SCHEMES)} with symmetric "
                    f"weights, and this run has {assignment}."
                )
            plan.decisions["backward"] = (
                f"int8, in {count} of {len(assignment.linear)} quantized linear layers"
            )
        prepare_qat(model, assignment, chooser)

    return quantize


def adapting(config: Lora, source: ModelSource, plan: Plan) -> Transform:
    kind = ("Q" if config.quantize_base else "") + ("DoRA" if config.dora else "LoRA")

    def add_adapters(model: Any) -> None:
        layers = linear_layers(model)
        check_patterns("lora.targets", config.targets, list(layers))
        targets = [name for name in layers if matches(name, config.targets or ["*"])]
        settings = LoraConfig(
            task_type="CAUSAL_LM",
            r=config.rank,
            lora_alpha=int(config.alpha) if config.alpha == int(config.alpha) else config.alpha,
            lora_dropout=config.dropout,
            target_modules=targets,
            use_dora=config.dora,
            fan_in_fan_out=any(is_transposed(layers[name]) for name in targets),
        )
        inject_adapter_in_model(settings, model)
        for name in targets:
            _start_in_fp32(model.get_submodule(name))
        if config.quantize_base:
            _pack_base(model, source, plan)
        plan.decisions["adapters"] = f"{kind} of rank {config.rank} on {len(targets)} layers"

    return add_adapters


@torch.no_grad()
def _start_in_fp32(layer: Any) -> None:
    """peft rounds a new adapter to the frozen weight's dtype, on which the result must not depend."""
    for parameter in layer.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    layer.reset_lora_parameters("default", True)
    for magnitude in layer.lora_magnitude_vector.values():
        weight = layer.base_layer.weight.float()
        magnitude.weight.copy_(torch.linalg.vector_norm(weight, dim=0 if layer.fan_in_fan_out else 1))


def _pack_base(model: nn.Module, source: ModelSource, plan: Plan) -> None:
    scheme = make_scheme("w4a16", scale_dtype=source.dtype)
    for name, layer in linear_layers(model).items():
        if is_transposed(layer) or layer.get_parameter("weight").shape[1] % (scheme.group_size or 1):
            raise UserError(
                f"lora.quantize_base needs plain linear layers whose width {scheme.group_size} divides, "
                f"which {name.removesuffix('.base_layer')} is not."
            )
        frozen = FrozenLinear(layer, scheme, plan.matmul, plan.dtype)
        model.set_submodule(name, frozen)
        parent = model.get_submodule(name.rpartition(".")[0])
        for lengths in getattr(parent, "lora_magnitude_vector", {}).values():
            lengths.weight.data = frozen.weight.norm(dim=1)  # DoRA starts from the rounded rows
