"""A training run from plan to report. A recipe gives it a model and an objective, and nothing else."""

import gc
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch

from hwqat.calibration.model import calibrate, initializing, is_calibrated, wanted_rows
from hwqat.config.schema import SELF, Lora, TrainedQuantization, TrainingConfig
from hwqat.data.batches import Batch, Order, epoch_steps
from hwqat.data.samples import Sample
from hwqat.data.splits import SELF_ROWS, source_names
from hwqat.data.tokenizing import BLOCK_LENGTH, ROW_LENGTH
from hwqat.distributed import world
from hwqat.errors import OnlyConfig, UserError
from hwqat.kernels.device import Plan
from hwqat.models.prediction import LanguageModel
from hwqat.models.source import ModelSource
from hwqat.output.folder import Output
from hwqat.output.manifest import Damaged, seal, unseal
from hwqat.output.report import Results
from hwqat.pipeline.model_setup import Blueprint, Transform, adapting, quantizing, remove_dropout
from hwqat.pipeline.stages import Delivery, open_data
from hwqat.train.block_options import Savers
from hwqat.train.checkpoints import Checkpoint, Checkpoints, Progress, newest_checkpoint
from hwqat.train.fsdp import Sharding, reshard
from hwqat.train.identity import BATCH, Identity
from hwqat.train.memory_estimate import Estimate, keeps_codes
from hwqat.train.objectives import Objective
from hwqat.train.observers import check_observers, observing
from hwqat.train.optimizer import OptimizerPlan, Updater
from hwqat.train.snapshot import Snapshot, seed_rank
from hwqat.train.trainer import Trainer


def trained_model(
    config: TrainingConfig,
    source: ModelSource,
    plan: Plan,
    lora: Lora | None = None,
    quant: TrainedQuantization | None = None,
    dropout: bool = True,
    calibration_obstacle: str | None = None,
) -> Blueprint:
    """The model to train: with adapters first, and quantization around them. `dropout` is the model's own."""
    if not config.train.master_weights and (lora or plan.dtype == torch.float32):
        cause = "adapters, which are always fp32" if lora else "a run in fp32; set dtype=bf16"
        raise UserError(f"train.master_weights=false has no effect on {cause}.")
    transforms: list[Transform] = [] if dropout else [remove_dropout]
    if lora:
        transforms.append(adapting(lora, source, plan))
    if quant and quant.scheme:
        for key in ("dropout", "dora", "quantize_base"):
            if lora and getattr(lora, key):
                raise UserError(
                    f"lora.{key} has no meaning under quant.scheme, where the adapter is merged into the "
                    "weight before that is quantized. Leave it out."
                )
        transforms += [quantizing(quant, source, plan), *initializing(quant, plan, calibration_obstacle)]
    full_dtype = torch.float32 if config.train.master_weights else plan.dtype
    return Blueprint(source, source.frozen_dtype(plan) if lora else full_dtype, transforms)


class TrainingJob:
    def __init__(
        self,
        config: TrainingConfig,
        plan: Plan,
        model: Blueprint,
        objective: Objective,
        *,
        default_lr: float,
        claim_recovery: bool = False,
    ) -> None:
        """Checks all it can without weights. `claim_recovery`: the run only imitates the float model."""
        self._sizes_self_data = config.data.self_rows is None and SELF in source_names(config.data.train)
        quant = getattr(config, "quant", None)
        self._quant: TrainedQuantization | None = quant if getattr(quant, "scheme", None) else None
        skeleton = LanguageModel(model.rehearse(), plan).module
        least_rows = wanted_rows(skeleton, self._quant, config.data.max_seq_len) if self._quant else 0
        self.config = config = _resolved(config, default_lr, least_rows)
        if is_calibrated(skeleton) and hasattr(skeleton, "peft_config"):
            plan.note(
                "Calibration changes the frozen weights, so only the merged model is saved. "
                "quant.init=rtn saves the adapter too."
            )
        self._plan = plan
        self._model = model
        self._objective = objective
        self._claim_recovery = claim_recovery
        _check_data(config, objective)
        plan.decisions["objective"] = str(objective)

        self._sharding = Sharding.planned(config.sharding, plan)
        trained = [parameter for parameter in skeleton.parameters() if parameter.requires_grad]
        self._trained_parameters = sum(parameter.numel() for parameter in trained)
        self._optimizer = OptimizerPlan(config, trained[0].dtype, plan)
        self._savers = Savers(config, skeleton, plan)
        teacher = objective.companion and objective.companion.rehearse()
        if _has_only_config(Path(model.source.name)):
            length = config.data.max_seq_len or (BLOCK_LENGTH if config.data.train == SELF else ROW_LENGTH)
            Estimate(config, plan, skeleton, teacher, length).write_in_plan()
            plan.note(f"The memory is for rows of {length:,} tokens, which data.max_seq_len sets.")
            raise OnlyConfig(f"{model.source.name} has no tokenizer and no weights, so it cannot be trained.")
        self._data = open_data(config.data, model.source, plan, objective.pairs)
        self._delivery = Delivery(config, model.source, self._data, self._quant, plan, self._sharding)
        Estimate(config, plan, skeleton, teacher, self._data.longest).write_in_plan()
        self._resuming = False
        self._resumed: Checkpoint | None = None
        self._settle_length(config.train.batch_size * config.train.grad_accum * world.size())
        check_observers(config, self._steps)
        if self._quant and self._quant.start_step >= self._steps:
            plan.note(
                f"quant.start_step={self._quant.start_step} is past the last step, so no step is quantized."
            )

    def _settle_length(self, rows_per_step: int) -> None:
        train = self.config.train
        self._rows_per_step = rows_per_step
        self._steps = train.steps or train.epochs * epoch_steps(
            self._data.train_rows, rows_per_step, train.steps_per_epoch
        )
        self._plan.decisions["training"] = (
            f"{self._steps:,} steps of {rows_per_step} rows, "
            f"on {self._trained_parameters / 1e6:,.1f}M parameters"
        )

    def resume(self, output: Output) -> None:
        """Plan to continue from the newest whole checkpoint. Refuses what would make it another run."""
        plan = self._plan
        self._resuming, self._resumed = True, newest_checkpoint(output, plan.note)
        if self._resumed is None:
            plan.decisions["resume"] = "there is no checkpoint yet, so the run starts from its first step"
            return
        then = self._resumed.run
        if then.recipe != output.recipe:
            raise UserError(
                f"{output.folder} holds a run of {then.recipe}, which {output.recipe} cannot resume."
            )
        if self._sizes_self_data:  # the run keeps the text that it has, however long it becomes
            rows = then.settings["data"]["self_rows"]
            self._data.self_rows = rows or SELF_ROWS
            data = self.config.data.model_copy(update={"self_rows": rows})
            self.config = self.config.model_copy(update={"data": data})
        changed = then.changed_settings(self._settled_config())
        # On another number of ranks a step keeps its rows, and each rank accumulates more or fewer of them.
        self._settle_length(self._rows_per_step if changed.keys() & set(BATCH) else then.rows_per_step)
        now = self._identity(output)
        if conflicts := then.conflicts(now, changed):
            raise UserError(
                "--resume cannot continue with changes that would alter the result:\n"
                + "".join(f"  {line}\n" for line in conflicts)
                + f"--config {output / 'config.yaml'} gives the run's own settings."
            )
        if self.config.optimizer.in_backward and now.rows_per_step > now.ranks * self.config.train.batch_size:
            raise UserError(
                f"optimizer.in_backward needs each step's {now.rows_per_step} rows in one pass. "
                "Raise train.batch_size to hold them, or turn it off."
            )
        plan.decisions["resume"] = f"after step {self._resumed.progress.step:,}"
        for line in then.consequences(now, changed):
            plan.note(line)

    def run(self, output: Output) -> Results:
        identity, done = self._identity(output), self._resumed.progress if self._resumed else Progress()
        self._take_baseline(output, identity)
        trainer = self.make_trainer(Snapshot(output.checkpoint(done.step)) if self._resumed else None)
        checkpoints = Checkpoints(output, self.config.train, identity, done.step)
        with observing(self.config, range(done.step, self._steps), output, self._plan.backend) as observe:
            speed = trainer.run(done, observe, checkpoints)
        model = trainer.model.module
        trainer.updater.close()
        del trainer  # the optimizer's state and the teacher make room for the model that is loaded back
        self._free_models()
        return self._delivery.deliver(model, output, self._claim_recovery).model_copy(update={"speed": speed})

    def make_trainer(self, snapshot: Snapshot | None = None) -> Trainer:
        config, plan, companion = self.config, self._plan, self._objective.companion
        self._free_models()
        torch.manual_seed(config.seed)
        model = self._model.build(plan, self._sharding, self._savers.apply)
        frozen = companion.build(plan, self._sharding) if companion else None
        if snapshot:
            snapshot.restore_model(model.module)
        else:
            self._prepare_weights(model)
        updater = Updater(model.module.parameters(), self._optimizer)
        seed_rank(config.seed, self._resumed.progress.step if self._resumed else 0)
        if snapshot and self._resumed:
            snapshot.restore_optimizer(model.module, updater)
            if (self._resumed.run.ranks, self._resumed.run.backend) == (
                world.size(),
                plan.backend.name,
            ):
                snapshot.restore_random(plan.backend)
        return Trainer(
            config=config,
            steps=self._steps,
            first_quantized_step=self._quant.start_step if self._quant else 0,
            model=model,
            frozen=frozen,
            objective=self._objective,
            updater=updater,
            savers=self._savers,
            order=Order(
                self._data.train,
                self._rows_per_step,
                config.seed,
                config.data.shuffle,
                config.train.steps_per_epoch,
            ),
            held_out=list(self._data.held_out) if config.train.eval_every else [],
            rewrites_frozen=self._quant is not None,
            keeps_codes=keeps_codes(config),
        )

    def _prepare_weights(self, model: LanguageModel) -> None:
        """Once in a run: the model is built and sharded, and has no optimizer yet."""
        if self.config.data.packed:
            _check_packing(model)
        reshard(model.module)
        if self._quant and is_calibrated(model.module):
            calibrate(model.module, self._model.source, self._data.train, self._quant, self._plan)

    def _take_baseline(self, output: Output, identity: Identity) -> None:
        """Write `self` data and measure the starting model, unless an earlier start of this run did."""
        folder = output / ".baseline"
        with suppress(Damaged):
            record = unseal(folder) if self._resuming else None
            if record and (then := Identity.model_validate(record["run"])).recipe == identity.recipe:
                changed = then.changed_settings(self._settled_config())
                if not then.conflicts(identity, changed):
                    self._delivery.recall_baseline(folder, record)
                    return
        self._delivery.measure_float()
        if self._quant:
            self._delivery.measure_rounded(output)
        with output.publishing(folder) as partial:
            seal(partial, self._delivery.store_baseline(partial) | {"run": identity.model_dump(mode="json")})

    def _free_models(self) -> None:
        """FSDP's hooks make a cycle, so a sharded model stays on the device until it is collected."""
        if self._sharding:
            gc.collect()

    def _settled_config(self) -> TrainingConfig:
        return self.config.model_copy(update={"dtype": self._plan.decisions["dtype"]})

    def _identity(self, output: Output) -> Identity:
        return Identity(
            recipe=output.recipe,
            backend=self._plan.backend.name,
            ranks=world.size(),
            rows_per_step=self._rows_per_step,
            steps=self._steps,
            settings=self._settled_config().model_dump(mode="json"),
            inputs=self._fingerprints,
        )

    @cached_property
    def _fingerprints(self) -> dict[str, int]:
        sources = {"model": self._model.source}
        if (companion := self._objective.companion) and companion.source is not self._model.source:
            sources["teacher"] = companion.source
        return {key: source.fingerprint() for key, source in sources.items()} | self._data.fingerprints()


def _resolved(config: TrainingConfig, default_lr: float, least_self_rows: int) -> TrainingConfig:
    optimizer, data, train = config.optimizer, config.data, config.train
    if optimizer.lr is None:
        optimizer = optimizer.model_copy(update={"lr": default_lr})
    if data.self_rows is None and train.steps and SELF in source_names(data.train):
        rows = train.steps * train.batch_size * train.grad_accum * world.size()
        data = data.model_copy(update={"self_rows": max(rows, least_self_rows)})
    return config.model_copy(update={"optimizer": optimizer, "data": data})


def _has_only_config(folder: Path) -> bool:
    return folder.is_dir() and set(os.listdir(folder)) <= {"config.json", "generation_config.json"}


def _check_data(config: TrainingConfig, objective: Objective) -> None:
    data = config.data
    if not data.train:
        raise UserError("This recipe needs data. Set data.train to a file, a folder or a hub data set.")
    if data.self_rows and SELF not in source_names(data.train):
        raise UserError("data.self_rows has no effect unless data.train=self.")
    if objective.pairs and (data.packed or SELF in source_names(data.train) + source_names(data.eval)):
        raise UserError(
            "Preference pairs can be neither packed (data.packed) nor written by the model (self)."
        )


@torch.no_grad()
def _check_packing(model: LanguageModel) -> None:
    """Recurrent models, and those that build their own masks, would let packed samples see each other."""
    model.module.eval()
    rows = [
        Sample.join([Sample.of(first, [-100] * 3), Sample.of([3, 4, 5])]) for first in ([1, 2, 3], [6, 7, 8])
    ]
    one, other = (model.predict(Batch.of([row], model.plan.device)).hidden.float() for row in rows)
    if not torch.allclose(one, other, atol=1e-5):
        raise UserError("This model cannot keep packed samples apart. Set data.packed=false.")
