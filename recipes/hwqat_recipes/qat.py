"""Quantization-aware training of every weight."""

from typing import Literal

from hwqat.config.schema import SELF, Lora, TrainData, TrainedQuantization, TrainingConfig
from hwqat.data.splits import source_names
from hwqat.grids.schemes import make_scheme
from hwqat.kernels.device import Plan
from hwqat.pipeline.model_setup import Blueprint, freeze
from hwqat.pipeline.stages import open_model
from hwqat.pipeline.training import TrainingJob, trained_model
from hwqat.recipe import Recipe
from hwqat.train.objectives import Distill, Labels

# By bit width: the wider the steps between codes, the further a weight has to move to change its own.
DISTILL_RATES = {4: 3e-5, 3: 8e-5, 2: 2.5e-4}
RTN_FACTOR = 3  # plain rounding leaves more to mend
LORA_FACTOR = 5


class QatConfig(TrainingConfig):
    objective: Literal["auto", "labels", "distill"] = "auto"
    """labels learns the data, distill stays like the float model. auto: distill on `self`, else labels."""
    data: TrainData = TrainData(train=SELF)
    quant: TrainedQuantization = TrainedQuantization(scheme="w4a8")


def prepare(config: QatConfig, plan: Plan, lora: Lora | None = None) -> TrainingJob:
    bits = make_scheme(config.quant.require_scheme()).weight_bits
    source = open_model(config, plan)
    on_self = source_names(config.data.train) == [SELF]
    if config.objective == "labels" or (config.objective == "auto" and not on_self):
        model = trained_model(config, source, plan, lora, config.quant)
        return TrainingJob(config, plan, model, Labels(), default_lr=3e-4 if lora else 2e-5)
    model = trained_model(config, source, plan, lora, config.quant, dropout=False)
    objective = Distill(Blueprint(source, plan.dtype, [freeze]))
    rate = DISTILL_RATES[min(bits, 4)] * (LORA_FACTOR if lora else 1)
    if config.quant.init == "rtn" or config.quant.start_step:
        rate *= RTN_FACTOR
    return TrainingJob(config, plan, model, objective, default_lr=rate, claim_recovery=True)


RECIPE = Recipe(
    summary="Make a 4-bit model by quantization-aware training. Needs no data.",
    config=QatConfig,
    prepare=prepare,
    example=lambda assets: assets.training(assets.text) | {"objective": "distill"},
)
