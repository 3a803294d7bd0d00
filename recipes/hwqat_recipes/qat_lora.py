"""Quantization-aware training of adapters, as Q(W + BA): the merged, packed model is the trained one."""

from hwqat.config.schema import Lora
from hwqat.recipe import Recipe
from hwqat_recipes.qat import QatConfig, prepare


class QatLoraConfig(QatConfig):
    lora: Lora = Lora()


RECIPE = Recipe(
    summary="Like qat, but train only LoRA adapters, merged before quantization.",
    config=QatLoraConfig,
    prepare=lambda config, plan: prepare(config, plan, config.lora),
    example=lambda assets: assets.training(assets.chat),
)
