"""A training run from plan to report. A recipe gives it a model and an objective, and nothing else."""

from math import ceil

import torch

from hwqat.backend.plan import Plan
from hwqat.config.schema import SELF, Lora, TrainedQuantization, TrainingConfig
from hwqat.data.batches import Batch, Order
from hwqat.data.samples import Sample
from hwqat.data.splits import source_names
from hwqat.errors import UserError
from hwqat.formats.output import Output
from hwqat.formats.report import Results
from hwqat.formats.source import ModelSource
from hwqat.train.blueprint import Blueprint, Transform, adapting, quantizing, remove_dropout
from hwqat.train.delivery import Delivery, open_data
from hwqat.train.objectives import Objective
from hwqat.train.observers import check_observers, observing
from hwqat.train.optimizer import OptimizerPlan, Updater
from hwqat.train.prediction import LanguageModel
from hwqat.train.savers import Savers
from hwqat.train.trainer import Trainer


def trained_model(
    config: TrainingConfig,
    source: ModelSource,
    plan: Plan,
    lora: Lora | None = None,
    quant: TrainedQuantization | None = None,
    dropout: bool = True,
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
        transforms.append(quantizing(quant, source, plan))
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
        self.config = config = _resolved(config, default_lr)
        quant = getattr(config, "quant", None)
        self._quant: TrainedQuantization | None = quant if quant and quant.scheme else None
        self._plan = plan
        self._model = model
        self._objective = objective
        self._claim_recovery = claim_recovery
        _check_data(config, objective)
        plan.decisions["objective"] = str(objective)

        skeleton = LanguageModel(model.rehearse(), plan).module
        trained = [parameter for parameter in skeleton.parameters() if parameter.requires_grad]
        self._optimizer = OptimizerPlan(config, trained[0].dtype, plan)
        self._savers = Savers(config, skeleton, plan)
        self._data = open_data(config.data, model.source, plan, objective.pairs)
        self._delivery = Delivery(config, model.source, self._data, self._quant, plan)

        train = config.train
        self._rows_per_step = train.batch_size * train.grad_accum
        self._steps = train.steps or train.epochs * ceil(self._data.train_rows / self._rows_per_step)
        check_observers(config, self._steps)
        plan.decisions["training"] = (
            f"{self._steps:,} steps of {self._rows_per_step} rows, "
            f"on {sum(parameter.numel() for parameter in trained) / 1e6:,.1f}M parameters"
        )
        if self._quant and self._quant.start_step >= self._steps:
            plan.note(
                f"quant.start_step={self._quant.start_step} is past the last step, so no step is quantized."
            )

    def run(self, output: Output) -> Results:
        self._delivery.measure_float()
        if self._quant:
            self._delivery.measure_rounded(output)
        trainer = self.make_trainer()
        with observing(self.config, self._steps, output, self._plan.backend) as observe:
            speed = trainer.run(observe)
        model = trainer.model.module
        trainer.updater.close()
        del trainer  # the optimizer's state and the teacher make room for the model that is loaded back
        return self._delivery.deliver(model, output, self._claim_recovery).model_copy(update={"speed": speed})

    def make_trainer(self) -> Trainer:
        config, plan, companion = self.config, self._plan, self._objective.companion
        torch.manual_seed(config.seed)
        model = self._model.build(plan)
        if config.data.packed:
            _check_packing(model)
        self._savers.apply(model.module)
        return Trainer(
            config=config,
            steps=self._steps,
            first_quantized_step=self._quant.start_step if self._quant else 0,
            model=model,
            frozen=companion.build(plan) if companion else None,
            objective=self._objective,
            updater=Updater(model.module.parameters(), self._optimizer),
            savers=self._savers,
            order=Order(self._data.train, self._rows_per_step, config.seed, config.data.shuffle),
            held_out=list(self._data.held_out) if config.train.eval_every else [],
        )


def _resolved(config: TrainingConfig, default_lr: float) -> TrainingConfig:
    optimizer, data, train = config.optimizer, config.data, config.train
    if optimizer.lr is None:
        optimizer = optimizer.model_copy(update={"lr": default_lr})
    if data.self_rows is None and train.steps and SELF in source_names(data.train):
        data = data.model_copy(update={"self_rows": train.steps * train.batch_size * train.grad_accum})
    return config.model_copy(update={"optimizer": optimizer, "data": data})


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
