"""The training stage: its plan, and the trainer that it starts."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch

from hwqat.config.schema import TrainingConfig
from hwqat.data.batches import Batch, Order, deal, epoch_steps
from hwqat.data.samples import Sample
from hwqat.data.splits import Splits
from hwqat.distributed import world
from hwqat.errors import UserError
from hwqat.models.prediction import LanguageModel
from hwqat.models.weights import Weights
from hwqat.output.folder import Output
from hwqat.output.report import BitAllocation, Speed
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.pipeline.stages import float_model
from hwqat.plan_log import PlanLog
from hwqat.sources.unwrapped import unwrapped_name, wrapper_paths
from hwqat.targets.saving import read_weights
from hwqat.terminal import progress
from hwqat.train.block_options import BlockOptions
from hwqat.train.checkpoints import METHOD, Checkpoint, Checkpoints, Progress
from hwqat.train.fsdp import reshard
from hwqat.train.identity import Identity
from hwqat.train.objectives import Distill, Objective, StoredDistill
from hwqat.train.observers import observing
from hwqat.train.optimizer import OptimizerPlan, Updater
from hwqat.train.snapshot import Snapshot, seed_rank
from hwqat.train.stored_teacher import StoredTeacher
from hwqat.train.trainer import Trainer


@dataclass(frozen=True)
class TrainingPlan:
    config: TrainingConfig
    objective: Objective
    frozen: ModelSetup | None
    """The model that the objective consults."""
    optimizer: OptimizerPlan
    block_options: BlockOptions
    trained_parameters: int
    rows_per_step: int = 0
    steps: int = 0
    resumed: Checkpoint | None = None

    def with_length(self, rows_per_step: int, data: Splits, log: PlanLog) -> "TrainingPlan":
        train, size = self.config.train, f"{self.trained_parameters / 1e6:,.1f}M parameters"
        per_epoch = epoch_steps(data.train_rows, rows_per_step, train.steps_per_epoch)
        steps = train.steps or train.epochs * per_epoch
        log.decide("training", f"{steps:,} steps of {rows_per_step} rows, on {size}")
        return replace(self, rows_per_step=rows_per_step, steps=steps)

    def tokens(self, data: Splits) -> float:
        """About as many as its steps read."""
        return self.steps * min(self.rows_per_step / data.train_rows, 1) * data.train_tokens

    def with_stored_teacher(self, setup: ModelSetup, weights: Weights, data: Splits) -> "TrainingPlan":
        """If the config asks for that. Each rank stores the rows that are dealt to it in the steps left."""
        if not (count := self.config.train.teacher_top_k):
            return self
        assert self.frozen is not None
        assert isinstance(self.objective, Distill)
        source, structure = self.frozen.source, setup.source.structure
        placed = replace(setup, source=source, sharding=None)
        teacher = float_model(placed, weights if source is setup.source else read_weights(source))
        vocabulary = structure.shapes[f"{structure.head}.weight"][0]
        stored, order = StoredTeacher(count, vocabulary, setup.context.spill.made_folder()), self._order(data)
        steps = range(self.resumed.progress.step if self.resumed else 0, self.steps)
        validated = [list(data.held_out)] if self.config.train.eval_every else []
        with progress("Asking the teacher", len(steps) + len(validated)) as advance:
            for rows in chain(map(order.rows, steps), validated):
                for some in deal(rows, self.config.train.batch_size, world.rank(), world.size()):
                    for row in some or rows[:1]:  # as the trainer takes them
                        stored.add(teacher, row)
                advance("")
        return replace(self, objective=StoredDistill(stored, self.objective.kl_share), frozen=None)

    def build(self, setup: ModelSetup, weights: Weights) -> tuple[LanguageModel, LanguageModel | None]:
        """The model to train, and any that the objective consults."""
        setup.context.backend.seed(self.config.seed)
        model, frozen = setup.build(weights, self.block_options), None
        if other := self.frozen:
            frozen = other.build(weights if other.source is setup.source else read_weights(other.source))
        if self.config.data.packed and not self.resumed:
            _check_packing(model)
        return model, frozen

    def start(
        self, setup: ModelSetup, model: LanguageModel, frozen: LanguageModel | None, data: Splits
    ) -> Trainer:
        """From the checkpoint, if there is one."""
        config, backend, resumed = self.config, setup.context.backend, self.resumed
        if resumed:
            former_name = partial(unwrapped_name, wrapper_paths(setup.source.structure))
            (snapshot := Snapshot(resumed.folder, former_name)).restore_model(model.module)
        updater = Updater(model.module.parameters(), self.optimizer)
        seed_rank(backend, config.seed, resumed.progress.step if resumed else 0)
        if resumed:
            snapshot.restore_optimizer(model.module, updater)
            if (resumed.run.ranks, resumed.run.backend) == (world.size(), backend.name):
                snapshot.restore_random(backend)
        return Trainer(
            config=config,
            steps=self.steps,
            model=model,
            frozen=frozen,
            objective=self.objective,
            updater=updater,
            block_options=self.block_options,
            order=self._order(data),
            held_out=list(data.held_out) if config.train.eval_every else [],
            rewrites_frozen=setup.quant is not None,
        )

    def train(
        self, trainer: Trainer, identity: Identity, allotment: BitAllocation | None, output: Output
    ) -> Speed:
        done, backend = self.resumed.progress if self.resumed else Progress(), trainer.model.context.backend
        checkpoints = Checkpoints(
            output, self.config.train, identity, self.resumed.method if self.resumed else METHOD, allotment
        )
        with observing(self.config, range(done.step, self.steps), output, backend) as observe:
            speed = trainer.run(done, observe, checkpoints)
        trainer.updater.close()
        return speed

    def _order(self, data: Splits) -> Order:
        config = self.config
        return Order(
            data.train, self.rows_per_step, config.seed, config.data.shuffle, config.train.steps_per_epoch
        )


@torch.no_grad()
def _check_packing(model: LanguageModel) -> None:
    """A model that builds its own masks would let packed samples see each other."""
    model.module.eval()
    rows = [
        Sample.join([Sample.of(first, [-100] * 3), Sample.of([3, 4, 5])]) for first in ([1, 2, 3], [6, 7, 8])
    ]
    one, other = (model.predict(Batch.of([row], model.context.device)).hidden.float() for row in rows)
    reshard(model.module)
    if not torch.allclose(one, other, atol=1e-5):
        raise UserError("This model cannot keep packed samples apart. Set data.packed=false.")
