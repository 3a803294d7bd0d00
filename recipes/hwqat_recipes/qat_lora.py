"""Quantization-aware training of adapters, as Q(W + BA): the merged, packed model is the trained one."""

from hwqat.recipe import Lora, Recipe
from hwqat_recipes.qat import QatConfig, prepare


class QatLoraConfig(QatConfig):
    lora: Lora = Lora()


RECIPE = Recipe(
    summary="Like qat, but train only LoRA adapters, merged before quantization.",
    config=QatLoraConfig,
    prepare=lambda config, run: prepare(config, run, config.lora),
    example=lambda assets: assets.training(assets.chat),
)
