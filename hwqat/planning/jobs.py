"""From a recipe's choices to its job, which refuses all that it can before any weight is read."""

import os
from dataclasses import replace
from math import ceil

import torch

from hwqat.config.schema import SELF, Lora, MakingConfig, Quantization, TrainData, TrainingConfig
from hwqat.data.splits import AUTO, SELF_ROWS, Splits, source_names
from hwqat.data.tokenizing import BLOCK_LENGTH, ROW_LENGTH
from hwqat.distributed import world
from hwqat.errors import OnlyConfig, UserError
from hwqat.inference.model import frozen_dtype
from hwqat.pipeline.delivery import for_target
from hwqat.pipeline.job import ModelJob
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.pipeline.training import TrainingPlan
from hwqat.planning.context import RunContext
from hwqat.planning.images import check_images
from hwqat.planning.memory import fit_quantizing, fit_training
from hwqat.planning.methods import Method
from hwqat.sources.source import ModelSource
from hwqat.targets.quant_plan import plan_quantization
from hwqat.train.adapters import adapted_layers
from hwqat.train.block_options import BlockOptions
from hwqat.train.fsdp import Sharding
from hwqat.train.objectives import Distill, Objective
from hwqat.train.observers import check_observers
from hwqat.train.optimizer import OptimizerPlan

MOST_SELF_ROWS = 65_536


def quantizing_job(
    config: MakingConfig, run: RunContext, source: ModelSource, quant: Quantization, data: TrainData
) -> ModelJob:
    """Quantize without training. `data.train` serves calibration alone."""
    plan = for_target(config, quant, source, plan_quantization(source, quant, run.log), run.log)
    setup = ModelSetup(source, run.context, source.dtype, quant=plan)
    setup.rehearse()
    _note_expansion(source, run)
    if rows := _calibration_rows(setup, data):
        if not data.train:
            raise UserError("Calibration needs data. Set data.train, or quant.init=rtn.")
    elif data.train not in (None, SELF):
        run.log.note("data.train is not read, because rounding to nearest needs no data.")
    only_rounding = {"train": None, "eval": SELF if data.eval == AUTO else data.eval}
    data = data.model_copy(update={"self_rows": rows} if rows else only_rounding)
    if _is_only_config(source):
        fit_quantizing(config, setup, bool(data.train or data.eval), run)
        raise OnlyConfig(f"{source.name} has no tokenizer and no weights, so it cannot be quantized.")
    splits = run.open_data(data, source) if data.train or data.eval else None
    setup = fit_quantizing(config, setup, splits is not None, run)
    job = ModelJob(config, run, setup, splits, imitates=rows > 0, spare_limit=data.max_eval_tokens)
    return job.with_data(splits) if splits else job


def training_job(
    config: TrainingConfig,
    run: RunContext,
    source: ModelSource,
    objective: Objective,
    *,
    default_lr: float,
    default_steps: int | None = None,
    lora: Lora | None = None,
    dropout: bool = True,
) -> ModelJob:
    """Train every weight or else `lora` adapters, through quantization if the config has a `quant.scheme`.

    `dropout=False` turns off the model's own, for an objective that compares the model with itself.
    `default_steps` is the length of a calibrated run on `self` text for which the user gave none.
    """
    _check_config(config, objective, lora, fp32=run.context.dtype == torch.float32)
    if config.data.packed and source.structure.is_recurrent:
        cause = "This model's blocks carry a state along a row, so it cannot keep packed samples apart."
        raise UserError(f"{cause} Set data.packed=false.")
    source.structure.check_patterns("train.targets", config.train.targets, source.structure.modules)
    setup = _trained_setup(config, run, source, objective, lora)
    setup = replace(setup, dropout=dropout, targets=config.train.targets)
    data, train = config.data, config.train
    has_length = train.steps or data.self_rows or run.given_keys & {"train.epochs", "train.steps_per_epoch"}
    defaults_length = not has_length and source_names(data.train) == [SELF]
    if defaults_length and setup.calibration_tokens:
        config = config.model_copy(update={"train": train.model_copy(update={"steps": default_steps})})
    rows_per_step = train.batch_size * train.grad_accum * world.size()
    sizes_self_text = data.self_rows is None and SELF in source_names(data.train)
    if sizes_self_text:
        data = data.model_copy(update={"self_rows": _self_rows(config, setup, rows_per_step, run)})
    defaults_rate = config.optimizer.lr is None
    optimizer = config.optimizer.model_copy(update={"lr": default_lr} if defaults_rate else {})
    config = config.model_copy(update={"optimizer": optimizer, "data": data})

    plan, setup, splits = _plan_training(config, run, setup, objective)
    check_images(config, setup, objective, splits, run.log)
    config = plan.config
    teacher = objective.teacher if isinstance(objective, Distill) and objective.kl_share == 1 else None
    imitates = bool(
        setup.quant and teacher and (teacher.location, teacher.adapter) == (source.location, source.adapter)
    )
    job = ModelJob(
        config, run, setup, splits, None, imitates, sizes_self_text, data.max_eval_tokens, defaults_rate
    )
    job = replace(job, defaults_length=defaults_length).with_data(splits)
    assert job.data is not None
    plan = plan.with_length(rows_per_step, job.data, run.log)
    check_observers(config, plan.steps)
    if (start := config.trained_quant.start_step) >= plan.steps:
        run.log.note(f"quant.start_step={start} is past the last step, so no step is quantized.")
    return replace(job, training=plan)


def _trained_setup(
    config: TrainingConfig, run: RunContext, source: ModelSource, objective: Objective, lora: Lora | None
) -> ModelSetup:
    context, log, quant = run.context, run.log, None
    dtype = torch.float32 if config.train.master_weights else context.dtype
    if lora:
        kind = ("Q" if lora.quantize_base else "") + ("DoRA" if lora.dora else "LoRA")
        dtype, count = frozen_dtype(source, context), len(adapted_layers(source.structure, lora))
        log.decide("adapters", f"{kind} of rank {lora.rank} on {count} layers")
    if isinstance(config.quant, Quantization) and config.quant.scheme:
        obstacle = "lora=null, whose reference is the uncalibrated model"
        quant = plan_quantization(source, config.quant, log, obstacle if objective.needs_reference else None)
        if lora and quant.calibration_tokens:
            cause = "Calibration changes the frozen weights, so only the merged model is saved."
            log.note(f"{cause} quant.init=rtn saves the adapter too.")
    _note_expansion(source, run)
    quant = for_target(config, config.quant, source, quant, log)
    return ModelSetup(source, context, dtype, Sharding.planned(config.sharding, context, log), lora, quant)


def _plan_training(
    config: TrainingConfig, run: RunContext, setup: ModelSetup, objective: Objective
) -> tuple[TrainingPlan, ModelSetup, Splits]:
    context, log, name = run.context, run.log, setup.source.name
    log.decide("objective", str(objective))

    def planned(method: Method) -> TrainingPlan:
        model, config = method.skeletons[0].module, method.config
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = OptimizerPlan(config, trained[0].dtype, context, log)
        options = BlockOptions(config, model, context, log)
        return TrainingPlan(
            config, objective, method.frozen, optimizer, options, sum(map(torch.numel, trained))
        )

    def fitted(row_length: int, sample_length: int | None = None) -> tuple[TrainingPlan, ModelSetup]:
        method = fit_training(asked, row_length, sample_length, run)
        if count := method.config.train.teacher_top_k:
            log.decide("objective", f"{objective}, whose {count} likeliest tokens are stored")
        return planned(method), method.setup

    planned(asked := Method.of(config, setup, objective))  # it refuses before the data is read
    if _is_only_config(setup.source):
        fitted(
            length := config.data.max_seq_len or (BLOCK_LENGTH if config.data.train == SELF else ROW_LENGTH)
        )
        log.note(f"The memory is for rows of {length:,} tokens, which data.max_seq_len sets.")
        raise OnlyConfig(f"{name} has no tokenizer and no weights, so it cannot be trained.")
    data = run.open_data(config.data, setup.source, objective.pairs)
    return *fitted(data.longest, data.longest_sample if config.data.packed else None), data


def _is_only_config(source: ModelSource) -> bool:
    name = source.name
    return os.path.isdir(name) and set(os.listdir(name)) <= {"config.json", "generation_config.json"}


def _self_rows(config: TrainingConfig, setup: ModelSetup, rows_per_step: int, run: RunContext) -> int | None:
    """As many as training or calibration reads. None stands for the usual number."""
    steps, least = config.train.steps, _calibration_rows(setup, config.data)
    if not steps:
        return least if least > SELF_ROWS else None
    if steps * rows_per_step > MOST_SELF_ROWS:
        run.log.note(f"The model writes {MOST_SELF_ROWS:,} rows, which repeat. data.self_rows asks for more.")
    return max(min(steps * rows_per_step, MOST_SELF_ROWS), least)


def _calibration_rows(setup: ModelSetup, data: TrainData) -> int:
    length = data.max_seq_len or min(BLOCK_LENGTH, setup.source.context_length or BLOCK_LENGTH)
    return ceil(setup.calibration_tokens / length)


def _note_expansion(source: ModelSource, run: RunContext) -> None:
    if source.assignment:
        run.log.note(f"{source.name} is already quantized; its weights are expanded to float first.")


def _check_config(config: TrainingConfig, objective: Objective, lora: Lora | None, fp32: bool) -> None:
    data = config.data
    if not config.train.master_weights and (lora or fp32):
        cause = "adapters, which are always fp32" if lora else "a run in fp32; set dtype=bf16"
        raise UserError(f"train.master_weights=false has no effect on {cause}.")
    for key in ("dropout", "dora", "quantize_base") if lora and config.trained_quant.scheme else ():
        if getattr(lora, key):
            cause = "where the adapter is merged into the weight before that is quantized"
            raise UserError(f"lora.{key} has no meaning under quant.scheme, {cause}. Leave it out.")
    if lora and config.train.targets:
        raise UserError("train.targets has no effect under adapters. lora.targets says where those go.")
    if not data.train:
        raise UserError("This recipe needs data. Set data.train to a file, a folder or a hub data set.")
    if data.self_rows and SELF not in source_names(data.train):
        raise UserError("data.self_rows has no effect unless data.train=self.")
    if objective.pairs and (data.packed or SELF in source_names(data.train) + source_names(data.eval)):
        raise UserError(
            "Preference pairs can be neither packed (data.packed) nor written by the model (self)."
        )
