"""Plain fine-tuning of every weight."""

from hwqat.config.schema import Kernels, TrainingConfig
from hwqat.kernels.device import Plan
from hwqat.pipeline.stages import open_model
from hwqat.pipeline.training import TrainingJob, trained_model
from hwqat.recipe import Recipe
from hwqat.train.objectives import Labels


class FullConfig(TrainingConfig):
    quant: Kernels = Kernels()


def prepare(config: TrainingConfig, plan: Plan) -> TrainingJob:
    model = trained_model(config, open_model(config, plan), plan)
    return TrainingJob(config, plan, model, Labels(), default_lr=2e-5)


RECIPE = Recipe(
    summary="Fine-tune every weight.",
    config=FullConfig,
    prepare=prepare,
    example=lambda assets: assets.training(assets.chat),
)
