"""The user's own model object: finding it under its wrappers, and refusing what could not be saved."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from transformers import PreTrainedModel

from hwqat.errors import UserError, first_few
from hwqat.layers.lora import base_layer
from hwqat.layers.qat_linear import QatLinear, QatLora
from hwqat.layers.qat_weights import weight_rounding
from hwqat.models.spec import ModelSpec, untied
from hwqat.models.structure import ModelStructure, has_own_code
from hwqat.plan_log import PlanLog
from hwqat.sources.files import stored_tensors


@dataclass(frozen=True)
class Layout:
    """What the user may change after `prepare`, at a cost that they should hear of."""

    dtype: torch.dtype
    quantized: set[str]
    adapted: set[str]

    @classmethod
    def of(cls, model: nn.Module) -> "Layout":
        modules = {name: one for name, one in model.named_modules() if not name.endswith(".base_layer")}
        linear = {name for name, one in modules.items() if isinstance(base_layer(one), QatLinear)}
        others = {name for name, one in modules.items() if weight_rounding(one)}
        adapted = {name for name, one in modules.items() if isinstance(one, BaseTunerLayer)}
        return cls(next(model.parameters()).dtype, linear | others, adapted)

    def note_changes(self, now: "Layout", log: PlanLog) -> None:
        if lost := sorted(self.quantized - now.quantized):
            cause = "was replaced after hwqat.prepare, as by resize_token_embeddings"
            log.note(f"{first_few(lost)} {cause}. It computes unrounded, and is rounded when it is saved.")
        if late := sorted(now.adapted - self.adapted):
            log.note(f"Adapters added after hwqat.prepare reach only float layers: {first_few(late)}.")
        narrowed = now.dtype.itemsize < self.dtype.itemsize
        if narrowed or (self.adapted - now.adapted and now.dtype != torch.float32):
            cause = "The model was cast to" if narrowed else "Its adapters were merged in"
            log.note(f"{cause} {now.dtype} after hwqat.prepare, which has changed some codes. Save first.")


def note_dropped_scales(model: Any, log: PlanLog) -> None:
    folder = Path(model.name_or_path)
    if model.name_or_path and any(key.endswith((".steps", ".spacing")) for key in stored_tensors(folder)):
        log.note(
            f"{folder} is a checkpoint of a prepared model, whose scales from_pretrained has dropped. To "
            "keep them, load its weights again now, with model.load_state_dict or resume_from_checkpoint."
        )


def transformers_model(model: Any) -> Any:
    """Return the model inside any wrappers of peft, DistributedDataParallel or torch.compile."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    plain = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if plain is None:
        raise UserError(f"hwqat needs a transformers or peft model, and this is a {type(model).__name__}.")
    if any(isinstance(one, PeftModel) and one.active_peft_config.is_prompt_learning for one in modules):
        raise UserError("A learnt prompt is no part of the weights, so it could not be saved. Use LoRA.")
    if any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in modules):
        raise UserError("The library's calls need the whole model. `hwqat run` trains a sharded one.")
    if len(devices := {str(parameter.device) for parameter in plain.parameters()}) > 1 or "meta" in devices:
        raise UserError(
            f"The model's weights must be on one device, and are on {', '.join(sorted(devices))}."
        )
    if getattr(plain.config, "quantization_config", None):
        raise UserError("This model is quantized already. Start from the float one, or a float export.")
    return plain


def describe(model: Any) -> ModelSpec:
    config = copy.deepcopy(model.config)
    config.dtype, config._attn_implementation = next(model.parameters()).dtype, None
    # Code that came with the model is running already.
    spec = ModelSpec(model.name_or_path, config, type(model).__module__.startswith("transformers_modules"))
    try:
        is_causal = type(spec.skeleton()).__name__ in [kind.__name__ for kind in type(model).__mro__]
    except ValueError:
        is_causal = False
    if not is_causal:
        raise UserError(
            f"hwqat quantizes causal language and image-text models, which {type(model).__name__} is not."
        )
    _check_layers(model, spec.structure)
    embeddings = [model.get_submodule(name).weight for name in spec.structure.embeddings]
    if spec.structure.ties and embeddings[0] is not embeddings[-1]:  # the user gave it a head of its own
        return ModelSpec(spec.name, untied(config), spec.trust_remote_code)
    return spec


def _check_layers(model: nn.Module, structure: ModelStructure) -> None:
    """Refuse layers that the user has replaced, since a saved model has those that its config describes."""
    for name, kind in {**structure.linear, **structure.embeddings}.items():
        layer: Any = model.get_submodule(name)
        layer = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer
        if name in structure.own_code or isinstance(layer, QatLinear | AuxiliaryTrainingWrapper):
            continue
        is_patched = "forward" in vars(layer) and not hasattr(layer, "_hf_hook")  # accelerate's only moves
        if is_patched or has_own_code(layer) or type(layer).forward is not kind.forward:
            raise UserError(
                f"{name} is a {type(layer).__name__} with code of its own, which a saved model could not "
                f"keep: transformers would load it as a plain {kind.__name__}. Put that back in its place."
            )


def check_adapters(model: nn.Module, structure: ModelStructure, log: PlanLog) -> None:
    """Refuse adapters that cannot be merged into a linear layer's weight, and so could not be saved."""
    for name, module in model.named_modules():
        if not isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            continue
        if not isinstance(module, lora.Linear) or name not in structure.linear:
            raise UserError(
                f"peft has wrapped {name}, but hwqat merges only the LoRA adapters of linear layers before "
                "the head. Leave it out of target_modules, target_parameters and modules_to_save. To train "
                "it in full, call requires_grad_() on it."
            )
        active = [adapter for adapter in module.active_adapters if adapter in module.lora_A]
        if len(module.active_adapters) > 1 or any(
            one in module.lora_variant or module.lora_bias[one] for one in active
        ):
            kinds = "DoRA, another variant of LoRA, lora_bias or several active adapters"
            raise UserError(f"{name} has {kinds}. Use one plain LoRA adapter.")
        if isinstance(base_layer(module), QatLinear) and not isinstance(module, QatLora):
            raise UserError(f"The adapter of {name} was added after hwqat.prepare. Add adapters first.")
        if any(isinstance(module.lora_dropout[one], nn.Dropout) for one in active):
            log.note(
                "lora_dropout has no effect on a quantized layer, whose adapter is merged before rounding."
            )
