"""From a recipe's choices to its job, which refuses all that it can before any weight is read."""

from dataclasses import replace

import torch

from hwqat.budget.choices import Budget
from hwqat.config.schema import SELF, Lora, MakingConfig, Quantization, TrainData, TrainingConfig
from hwqat.data.batches import epoch_steps
from hwqat.data.filling import with_enough_calibration, with_enough_held_out
from hwqat.data.splits import AUTO, Splits, source_names
from hwqat.data.tokenizing import BLOCK_LENGTH, ROW_LENGTH
from hwqat.data.validation import with_validation
from hwqat.distributed import world
from hwqat.errors import OnlyConfig, UserError
from hwqat.evaluation.tasks import PlannedTasks
from hwqat.inference.answers import answer_length
from hwqat.inference.model import frozen_dtype
from hwqat.output.model_folder import Claim, ModelOutput
from hwqat.output.names import PUBLISH
from hwqat.pipeline.answering import has_room
from hwqat.pipeline.job import ModelJob
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.pipeline.run import RunPlan
from hwqat.pipeline.training_plan import TrainingPlan
from hwqat.plan_log import PlanLog
from hwqat.planning.context import RunContext
from hwqat.planning.defaults import calibration_rows, with_defaults
from hwqat.planning.disk import DiskPlan
from hwqat.planning.duration import calibration_tokens, estimate_seconds, log_time
from hwqat.planning.images import check_images
from hwqat.planning.memory import fit_quantizing, fit_training
from hwqat.planning.methods import LEARN, TOP_K, Method
from hwqat.planning.prompting import trained_tokenizer
from hwqat.planning.resume import EarlierRun, check_continues, earlier_run
from hwqat.planning.schemes import plan_schemes
from hwqat.sources.source import ModelSource
from hwqat.targets.registry import RUNTIMES
from hwqat.train.adapters import adapted_layers
from hwqat.train.fsdp import Sharding
from hwqat.train.identity import BATCH, LENGTH
from hwqat.train.objectives import Distill, Objective
from hwqat.train.observers import check_observers, log_files

TEMPLATE_ENTRY_BYTES = 64


def quantizing_job(
    config: MakingConfig, run: RunContext, source: ModelSource, quant: Quantization, data: TrainData
) -> ModelJob:
    """Plan to quantize without training. `data.train` serves calibration alone."""
    quant.main_scheme()  # which refuses a config without one
    earlier, (plan, budget) = earlier_run(run, trains=False), plan_schemes(config, quant, source, run.log)
    (setup := ModelSetup(source, run.context, source.dtype, quant=plan)).skeleton()
    rows = calibration_rows(setup, data)
    if rows and not data.train:
        raise UserError("Calibration needs data. Set data.train, or quant.init=rtn.")
    if not rows and data.train not in (None, SELF):
        run.log.note("data.train is not read, because rounding to nearest needs no data.")
    only_rounding = {"train": None, "eval": SELF if data.eval == AUTO else data.eval}
    data = data.model_copy(update={"self_rows": rows} if rows else only_rounding)
    if source.is_only_config:
        fit_quantizing(config, setup, bool(data.train or data.eval), run)
        raise OnlyConfig(f"{source.name} has no tokenizer and no weights, so it cannot be quantized.")
    has_data = bool(data.train or data.eval)
    splits = run.open_data(data, source) if has_data else Splits()
    setup = fit_quantizing(config, setup, has_data, run)
    splits = _completed(splits, data, setup, run, imitates=rows > 0)
    return _job(RunPlan(run.recipe, config, run.log, setup, budget, splits, imitates=rows > 0), run, earlier)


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
    """Plan to train every weight or else `lora` adapters, through any `quant.scheme` of the config.

    `dropout=False` turns off the model's own, for an objective that compares the model with itself.
    `default_steps` is the length of a calibrated run on `self` text for which the user gave none. Below
    4 bits such a run reads as many rows as calibration does.
    """
    _check_config(config, objective, lora, source, fp32=run.context.dtype == torch.float32)
    earlier = earlier_run(run, trains=True)
    setup, budget = _trained_setup(config, run, source, objective, lora)
    setup = replace(setup, dropout=dropout, targets=config.train.targets)
    config = with_defaults(
        config, setup, run, earlier, default_lr, default_steps, isinstance(objective, Distill)
    )
    run.log.decide("objective", str(objective))
    if earlier:  # it keeps its method, however much memory it finds now
        run = replace(run, given_keys=run.given_keys | {LEARN, TOP_K})
    method, splits = _fit_to_memory(Method.of(config, setup, objective), run)
    config, setup = method.config, method.setup
    check_images(config, setup, objective, splits, run.log)
    if setup.calibration_tokens and source_names(config.data.train) == [SELF]:
        # Calibration fits its rows so closely that training on them would find only noise.
        splits = replace(splits, self_calibration_rows=(rows := calibration_rows(setup, config.data)))
        run.log.decide("calibration", f"{rows:,} more rows of self, which training does not read")
    imitates = _imitates(setup, objective)
    splits = _completed(splits, config.data, setup, run, imitates)
    training = _with_length(method.plan(run.log), splits, earlier)
    trained = f"{method.trained_parameters / 1e6:,.1f}M parameters"
    run.log.decide("training", f"{training.steps:,} steps of {training.rows_per_step} rows, on {trained}")
    check_observers(config, training.steps)
    if (start := config.trained_quant.start_step) >= training.steps:
        run.log.note(f"quant.start_step={start} is past the last step, so no step is quantized.")
    tokenizer = trained_tokenizer(source.tokenizer, config.data, splits, imitates, run.log)
    if budget and tokenizer is not None and config.target == "llama.cpp":  # its file holds the template
        sizes = [len(str(one.chat_template).encode()) for one in (tokenizer, source.tokenizer)]
        budget = replace(budget, fixed_bytes=budget.fixed_bytes + sizes[0] - sizes[1] + TEMPLATE_ENTRY_BYTES)
    plan = RunPlan(run.recipe, config, run.log, setup, budget, splits, imitates, training, tokenizer)
    return _job(plan, run, earlier)


def _completed(splits: Splits, data: TrainData, setup: ModelSetup, run: RunContext, imitates: bool) -> Splits:
    """Return the splits with the rows that calibration needs, and that a run which imitates is judged on."""
    if imitates:
        splits = with_validation(splits, data.max_eval_tokens, run.log)
        if not source_names(data.eval) or data.eval == AUTO:
            splits = with_enough_held_out(splits, data.max_eval_tokens, run.log)
    if not (setup.quant and setup.calibration_tokens):
        return splits
    return with_enough_calibration(splits, setup.calibration_tokens, setup.quant.least_tokens, run.log)


def _job(plan: RunPlan, run: RunContext, earlier: EarlierRun | None) -> ModelJob:
    """Return the job, once the output folder has taken it."""
    plan = replace(plan, tasks=PlannedTasks.of(plan.config, plan.setup.source, plan.log))
    if calibration_tokens(plan):
        _ = plan.setup.context.solver  # so that its self-check comes now, and shows in the plan
    log_time([seconds := estimate_seconds(plan)], plan.log)
    if not isinstance(run.output, ModelOutput):
        return ModelJob(plan)
    if earlier:
        check_continues(earlier, plan, run.output)
    files = [PUBLISH] * (not run.output.parent) + ["adapter"] * plan.setup.saves_adapter
    files += log_files(plan.training.config) if plan.training else []
    if runtime := RUNTIMES.get(plan.config.target):
        files += runtime.files + (runtime.for_towers if plan.setup.source.structure.towers else ())
    steps = (plan.training.steps, plan.training.done.step) if plan.training else (0, 0)
    bases = [source.name for source in plan.sources if source.adapter]
    run.output.claim(Claim(files, *steps, bases, lambda: plan.identity.model_dump(mode="json")))
    disk = DiskPlan.of(plan, run.output, seconds.get("training", 0))
    if not run.output.parent:  # which counts all its sizes together
        disk.settle(plan.log, run.is_dry)
    return ModelJob(plan, disk.check, seconds, disk.parts)


def _trained_setup(
    config: TrainingConfig, run: RunContext, source: ModelSource, objective: Objective, lora: Lora | None
) -> tuple[ModelSetup, Budget | None]:
    context, log = run.context, run.log
    dtype = torch.float32 if config.train.master_weights else context.dtype
    if lora:
        kind = ("Q" if lora.quantize_base else "") + ("DoRA" if lora.dora else "LoRA")
        dtype, count = frozen_dtype(source, context), len(adapted_layers(source.structure, lora))
        log.decide("adapters", f"{kind} of rank {lora.rank} on {count} layers")
    obstacle = "lora=null, whose reference is the uncalibrated model" if objective.needs_reference else None
    quant, budget = plan_schemes(config, config.quant, source, log, obstacle)
    if config.trained_quant.backward == "auto" and context.kernels.gradient_matmul is not context.matmul:
        log.decide("backward", "int8, in groups")
    if lora and quant and quant.calibration_tokens:
        cause = "Calibration changes the frozen weights, so only the merged model is saved."
        log.note(f"{cause} quant.init=rtn saves the adapter too.")
    sharding = Sharding.planned(config.sharding, context, log)
    return ModelSetup(source, context, dtype, sharding, lora, quant), budget


def _fit_to_memory(asked: Method, run: RunContext) -> tuple[Method, Splits]:
    """Read the data, and return it with the method that fits in memory for its rows."""
    asked.plan(run.log)  # it refuses before the data is read
    config, source = asked.config.data, asked.setup.source
    if source.is_only_config:
        length = config.max_seq_len or (BLOCK_LENGTH if config.train == SELF else ROW_LENGTH)
        fit_training(asked, length, None, run).plan(run.log)
        run.log.note(f"The memory is for rows of {length:,} tokens, which data.max_seq_len sets.")
        raise OnlyConfig(f"{source.name} has no tokenizer and no weights, so it cannot be trained.")
    data = _with_answer_rows(run.open_data(config, source, asked.objective.pairs), asked, run.log)
    return fit_training(asked, data.longest, data.longest_sample if config.packed else None, run), data


def _with_answer_rows(data: Splits, method: Method, log: PlanLog) -> Splits:
    """Return the data with answers in the place of half the `self` rows, for a chat model below 4 bits."""
    setup, rows = method.setup, data.self_rows // 2
    is_wanted = setup.learn == "units" and setup.quant and setup.quant.assignment.is_below_4_bits
    if not (is_wanted and rows and _imitates(setup, method.objective) and has_room(data, setup.source)):
        return data
    length = method.config.data.max_seq_len or answer_length(setup.source)
    log.decide(
        "answers",
        f"{rows:,} rows of self are by the calibrated model, of {length:,} tokens each",
    )
    return replace(data, self_rows=data.self_rows - rows, answer_rows=rows, answer_length=length)


def _imitates(setup: ModelSetup, objective: Objective) -> bool:
    teacher = objective.teacher if isinstance(objective, Distill) and objective.kl_share == 1 else None
    own = setup.source.location, setup.source.adapter
    return bool(setup.quant and teacher and (teacher.location, teacher.adapter) == own)


def _with_length(plan: TrainingPlan, data: Splits, earlier: EarlierRun | None) -> TrainingPlan:
    """Return the plan with its steps. A resumed run keeps those that the user has not changed."""
    train = plan.config.train
    changed = earlier.identity.changed_settings(plan.config).keys() if earlier else set()
    rows = train.batch_size * train.grad_accum * world.size()
    if earlier and not changed & set(BATCH):  # on other ranks, each accumulates more or fewer of the rows
        rows = earlier.identity.rows_per_step
    steps = train.steps or train.epochs * epoch_steps(data.train_rows, rows, train.steps_per_epoch)
    if earlier and not changed & set(LENGTH):
        steps = earlier.identity.steps
    if plan.config.optimizer.in_backward and rows > train.batch_size * world.size():
        raise UserError(
            f"optimizer.in_backward needs each step's {rows} rows in one pass. "
            "Raise train.batch_size to hold them, or turn it off."
        )
    return replace(plan, rows_per_step=rows, steps=steps, resumed=earlier.checkpoint if earlier else None)


def _check_config(
    config: TrainingConfig, objective: Objective, lora: Lora | None, source: ModelSource, fp32: bool
) -> None:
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
    if data.packed and source.structure.is_recurrent:
        cause = "This model's blocks carry a state along a row, so it cannot keep packed samples apart."
        raise UserError(f"{cause} Set data.packed=false.")
    source.structure.check_patterns("train.targets", config.train.targets, source.structure.modules)
