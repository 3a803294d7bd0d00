"""What a run that trains on images, or trains towers, must refuse."""

from hwqat.config.schema import TrainingConfig
from hwqat.data.splits import Splits
from hwqat.distributed import world
from hwqat.errors import UserError
from hwqat.models.adapters import adapted_layers
from hwqat.models.source import ModelSource
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.plan_log import PlanLog
from hwqat.train.objectives import Objective


def check_images(
    config: TrainingConfig, setup: ModelSetup, objective: Objective, data: Splits, log: PlanLog
) -> None:
    source, count, teacher = setup.source, data.train.rows_with_images, objective.teacher
    adapted = adapted_layers(source.structure, setup.lora) if setup.lora else []
    if config.train.towers and (setup.lora or not count):
        cause = (
            "under adapters: name the towers in lora.targets" if setup.lora else "unless the data has images"
        )
        raise UserError(f"train.towers has no effect {cause}.")
    if not count:
        return
    trains_towers = config.train.towers or any(map(source.structure.is_in_tower, adapted))
    log.decide("towers", "trained" if trains_towers else "frozen")
    if count < data.train_rows:
        if getattr(source.config.get_text_config(), "cross_attention_layers", None):
            raise UserError("This model has blocks that run only for images, so each row needs one, or none.")
        if (
            trains_towers and world.size() > 1
        ):  # a rank without their gradients would leave the others waiting
            raise UserError("To train towers on several ranks, each row needs an image.")
    if teacher and _settings(teacher) != _settings(source):
        raise UserError(
            f"The data has images, and {teacher.name} does not process them as {source.name} does."
        )


def _settings(source: ModelSource) -> object:
    return source.processor and source.processor.to_dict()
