"""The library's four calls. The recipes prepare, calibrate and save by the same code."""

import glob
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hwqat.calibration import model as calibration
from hwqat.calibration.calibration_set import CalibrationSet
from hwqat.config.loading import load_config
from hwqat.config.schema import Section, TrainedQuantization
from hwqat.distributed import world
from hwqat.errors import UserError
from hwqat.layers.lora import Adapter, base_layer, merge
from hwqat.layers.qat_linear import QatLinear
from hwqat.layers.qat_weights import weight_rounding
from hwqat.library.batches import unpadded_batches
from hwqat.library.following import KernelFollower, set_params_by_range
from hwqat.library.live_model import Layout, check_adapters, describe, note_dropped_scales, transformers_model
from hwqat.library.migration import migrate_state_dict
from hwqat.library.origin import as_loaded
from hwqat.library.peft_checkpoints import keep_calibration_with_adapters, mark_calibrated
from hwqat.machine_errors import explaining
from hwqat.models.prediction import LanguageModel
from hwqat.models.prepare import QuantPlan, learn_scales, load_calibration, prepare_model
from hwqat.models.structure import matches
from hwqat.models.weights import Weights
from hwqat.output.model_files import MODEL_FILES, WEIGHT_FILES
from hwqat.output.stage_cache import NO_CACHE
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat.targets import exporting
from hwqat.targets.destination import writing_to
from hwqat.targets.quant_plan import plan_quantization
from hwqat.targets.saving import save_model
from hwqat.terminal import say

Model = TypeVar("Model", bound=nn.Module)
ATTRIBUTE = "_hwqat"


class _Keys(Section):
    quant: TrainedQuantization = TrainedQuantization()


@dataclass(frozen=True)
class _Prepared:
    plan: QuantPlan
    follower: KernelFollower
    log: PlanLog
    layout: Layout


def prepare(model: Model, scheme: str = "w4a16", **quant_keys: Any) -> Model:
    """Make a transformers or peft model compute as it will once it is quantized. In place; returns `model`.

    `quant_keys` are the keys of a config's `quant` section, such as `group_size`, `skip` and `layers`. Call
    it after adding any adapters, and before making the optimizer, because the scales are new parameters.
    """
    plain, log = transformers_model(model), PlanLog(shown=True)
    if hasattr(plain, ATTRIBUTE):
        raise UserError("This model is prepared already. For another scheme, load it again.")
    if foreign := sorted(quant_keys.keys() & {"start_step", "keep_codes"}):
        raise UserError(f"quant.{foreign[0]} needs hwqat's own trainer, so hwqat.prepare cannot honour it.")
    if budget := sorted(quant_keys.keys() & {"size", "bits", "serve_memory"}):
        raise UserError(f"quant.{budget[0]} needs data before any layer is made. Use it with hwqat.run.")
    config = load_config(_Keys, {"quant": {"scheme": scheme, **quant_keys}}).quant
    if config.learn in ("scales", "units", "gains"):
        log.note(f"quant.learn={config.learn} needs hwqat's own trainer. Here every weight is trained.")
    spec = describe(plain)
    check_adapters(plain, spec.structure, log)
    note_dropped_scales(plain, log)
    plan, follower = plan_quantization(spec, config, log), KernelFollower(config.kernels == "auto", log)
    if plan.calibration_tokens and (plan.assignment.with_input_scales or plan.assignment.kv_cache):
        log.note("The scales that are stored for activations are 1 until hwqat.calibrate sets them.")
    prepare_model(plain, plan, follower.context_for(next(plain.parameters())).kernels)
    learn_scales(plain)
    follower.follow(plain, plan.use)
    for name in {key.rpartition(".")[0] for key in plan.assignment.schemes}:
        set_params_by_range(plain.get_submodule(name))
    plain.register_load_state_dict_pre_hook(migrate_state_dict)
    keep_calibration_with_adapters(model, plain)
    setattr(plain, ATTRIBUTE, _Prepared(plan, follower, log, Layout.of(plain)))
    return model


def calibrate(model: nn.Module, batches: Iterable[Tensor | Mapping[str, Any]]) -> None:
    """Fit a prepared model's codes and scales to data, which wins back most of what rounding costs.

    A batch is a tensor of token ids, or the model's keyword arguments. Batches are read until they have
    given `calibration_tokens` tokens. The model's weights change, also those that are frozen.
    """
    plain, prepared = _prepared(model, "calibrate")
    if not prepared.plan.calibration_tokens:
        raise UserError('This model was prepared with init="rtn", so it has no scales to calibrate.')
    spec, first = describe(plain), next(plain.parameters())
    inputs = unpadded_batches(batches, spec, prepared.plan.calibration_tokens, first.device, prepared.log)
    context = prepared.follower.context_for(first)
    plan = replace(prepared.plan, assignment=replace(prepared.plan.assignment, structure=spec.structure))
    floats = LanguageModel(Weights.of(plain, spec).assemble(spec.dtype).to(first.device), spec, context)
    with torch.autocast(first.device.type, enabled=False), torch.no_grad():
        data = CalibrationSet.of(floats, inputs, prepared.log, NO_CACHE)
        replaced = prepared.layout.quantized - Layout.of(plain).quantized
        plan = replace(
            plan, smooths_head=not any(matches(name, replaced) for name in spec.structure.embeddings)
        )
        for part in calibration.calibrate(data, plan, spec.dtype, NO_CACHE):
            tensors = {key: x for key, x in part.tensors.items() if not matches(key, replaced)}
            load_calibration(plain, tensors)
        for layer in plain.modules():
            if isinstance(layer, QatLinear) and layer.scales is not None:
                layer.scales.zero_()
        # Calibration saw each adapter merged, and wrote the sum back.
        for name in filter(spec.structure.is_in_block, spec.structure.linear):
            if (adapter := Adapter.of(module := plain.get_submodule(name))) and adapter.b.any():
                weight, undoing = base_layer(module).weight, adapter._replace(scaling=-adapter.scaling)
                weight.copy_(merge(weight, undoing, module.fan_in_fan_out))
    mark_calibrated(plain)


def save(
    model: nn.Module, folder: str | os.PathLike[str], *, tokenizer: Any = None, overwrite: bool = False
) -> None:
    """Write a prepared model packed, with any adapters merged, and verify that it loads back the same.

    Other files in `folder` stay, and a model that is there gives way only to `overwrite`. The live model is
    left as it is, and may train on. In a process group only rank 0 writes.
    """
    plain, prepared = _prepared(model, "save")
    spec, assignment = describe(plain), prepared.plan.assignment
    check_adapters(plain, spec.structure, prepared.log)
    path = Path(folder).expanduser()
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise UserError(f"tokenizer= takes a transformers tokenizer, not a {type(tokenizer).__name__}.")
    if plain.name_or_path and path.resolve() == Path(plain.name_or_path).resolve() and path.is_dir():
        raise UserError(f"Writing {folder} would overwrite the float model that this one is made from.")
    if not _is_first_rank():
        return
    spec, tokenizer = as_loaded(spec, tokenizer, prepared.log)
    files = (*(WEIGHT_FILES if tokenizer is None else MODEL_FILES), *map(glob.escape, spec.carried_files))
    with world.assuming(1, 1), explaining(path), writing_to(path, files, overwrite, "overwrite=True") as new:
        save_model(plain, spec, replace(assignment, structure=spec.structure), tokenizer, new)
        if tokenizer is None:
            say(f"Note: {folder} gets no tokenizer, which exports and recipes need. Pass tokenizer=.")


def export(
    model: str | os.PathLike[str],
    format: str,
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    base: str | None = None,
    revision: str | None = None,
) -> None:
    """Write a saved model in another format, as `hwqat export` does."""
    if isinstance(model, nn.Module):
        raise UserError("hwqat.export takes a folder. Write the model to one with hwqat.save first.")
    if not _is_first_rank():
        return
    with world.assuming(1, 1), torch.random.fork_rng([]):
        source = ModelSource(os.fspath(model), trust_remote_code, base=base, revision=revision)
        done = exporting.export(source, format, Path(output), overwrite, "overwrite=True")
    for line in done.notes:
        say(f"Note: {line}")


def _is_first_rank() -> bool:
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0


def _prepared(model: nn.Module, call: str) -> tuple[Any, _Prepared]:
    plain = transformers_model(model)
    if not hasattr(plain, ATTRIBUTE):
        raise UserError(f"hwqat.{call} needs a model that hwqat.prepare has been called on.")
    prepared: _Prepared = getattr(plain, ATTRIBUTE)
    prepared.layout.note_changes(Layout.of(plain), prepared.log)
    for module in filter(weight_rounding, plain.modules()):  # the embedding may have been resized
        prepared.follower.bind(module, prepared.plan.use)
    return plain, prepared
