"""What a run that trains on images, or trains towers, must refuse."""

from hwqat.config.schema import TrainingConfig
from hwqat.data.splits import Splits
from hwqat.distributed import world
from hwqat.errors import UserError
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat.train.adapters import adapted_layers
from hwqat.train.objectives import Objective


def check_images(
    config: TrainingConfig, setup: ModelSetup, objective: Objective, data: Splits, log: PlanLog
) -> None:
    source, count, teacher = setup.source, data.train.rows_with_images, objective.teacher
    structure = source.structure
    if not structure.towers:
        return
    selected = [key for key in structure.keys if structure.selects(key, config.train.targets or ["*"])]
    trained = adapted_layers(structure, setup.lora) if setup.lora else selected
    crossing = getattr(source.config.get_text_config(), "cross_attention_layers", None) or ()
    for_images = tuple(f"{one}." for one in (*structure.towers, *(structure.blocks[n] for n in crossing)))
    trains_towers = any(map(structure.is_in_tower, trained))
    if not count:
        if all(f"{name}.".startswith(for_images) for name in trained):
            raise UserError("The parts that this run trains work only on images, and data.train has none.")
        if trains_towers:
            log.note("data.train has no images, so the towers learn nothing.")
        return
    log.decide("towers", "trained" if trains_towers else "frozen")
    if count < data.train_rows:
        if crossing:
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
