"""Fine-tuning through LoRA, DoRA or QLoRA adapters."""

from hwqat.config.schema import Kernels, Lora, TrainingConfig
from hwqat.kernels.device import Plan
from hwqat.pipeline.stages import open_model
from hwqat.pipeline.training import TrainingJob, trained_model
from hwqat.recipe import Recipe
from hwqat.train.objectives import Labels


class LoraConfig(TrainingConfig):
    lora: Lora = Lora()
    quant: Kernels = Kernels()


def prepare(config: LoraConfig, plan: Plan) -> TrainingJob:
    model = trained_model(config, open_model(config, plan), plan, config.lora)
    return TrainingJob(config, plan, model, Labels(), default_lr=3e-4)


RECIPE = Recipe(
    summary="Fine-tune LoRA adapters, also as DoRA or over a 4-bit base (QLoRA).",
    config=LoraConfig,
    prepare=prepare,
    example=lambda assets: assets.training(assets.chat),
)
