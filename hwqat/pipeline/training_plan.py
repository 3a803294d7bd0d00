"""How a run trains, as the plan settled it, and the trainer that follows from that."""

from collections.abc import Iterable
from dataclasses import dataclass

from hwqat.calibration.model import CalibratedPart
from hwqat.config.schema import TrainingConfig
from hwqat.data.batches import Order
from hwqat.data.splits import Splits
from hwqat.distributed import world
from hwqat.models.prepare import load_calibration
from hwqat.models.weights import Weights
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.targets.saving import read_weights
from hwqat.train.block_options import BlockOptions
from hwqat.train.checkpoints import Checkpoint, Progress
from hwqat.train.migration import open_snapshot
from hwqat.train.objectives import Objective
from hwqat.train.optimizer import OptimizerPlan, Updater
from hwqat.train.snapshot import seed_rank
from hwqat.train.trainer import Trainer


@dataclass(frozen=True)
class TrainingPlan:
    config: TrainingConfig
    objective: Objective
    frozen: ModelSetup | None
    """The model that the objective consults."""
    optimizer: OptimizerPlan
    block_options: BlockOptions
    rows_per_step: int = 0
    steps: int = 0
    resumed: Checkpoint | None = None

    @property
    def done(self) -> Progress:
        return self.resumed.progress if self.resumed else Progress()

    def tokens(self, data: Splits) -> float:
        """Return about how many tokens the steps read."""
        return self.steps * min(self.rows_per_step / data.train_rows, 1) * data.train_tokens

    def order(self, data: Splits) -> Order:
        config = self.config
        return Order(
            data.train, self.rows_per_step, config.seed, config.data.shuffle, config.train.steps_per_epoch
        )

    def trainer(
        self, setup: ModelSetup, weights: Weights, data: Splits, calibrated: Iterable[CalibratedPart]
    ) -> Trainer:
        """Build the models and the optimizer, and give them the calibrated weights or any checkpoint."""
        config, backend, resumed = self.config, setup.context.backend, self.resumed
        backend.seed(config.seed)
        model, other = setup.build(weights, self.block_options), self.frozen
        frozen = (
            other.build(weights if other.source is setup.source else read_weights(other.source))
            if other
            else None
        )
        for part in calibrated:
            load_calibration(model.module, part.tensors)
        if resumed:
            (snapshot := open_snapshot(resumed.folder, resumed.method, model.structure)).restore_model(
                model.module
            )
        updater = Updater(model.module.parameters(), self.optimizer)
        seed_rank(backend, config.seed, self.done.step)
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
            order=self.order(data),
            held_out=list(data.held_out) if config.train.eval_every else [],
            rewrites_frozen=setup.quant is not None,
        )
