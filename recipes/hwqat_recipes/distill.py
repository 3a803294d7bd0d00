"""Knowledge distillation from a separate teacher."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from hwqat import recipe
from hwqat.recipe import Job, Lora, Name, Recipe, TrainedQuantization, TrainingConfig, UserError


class DistillConfig(TrainingConfig):
    teacher: Name | None = None
    """The model to learn from, given like `model`. The two must share a tokenizer."""
    kd_ratio: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of the loss that is the KL from the teacher. The rest is the label loss."""
    lora: Lora | None = None
    """Set any key in it, such as lora.rank, to train adapters in place of every weight."""
    quant: TrainedQuantization = TrainedQuantization()


def prepare(config: DistillConfig, run: recipe.RunContext) -> Job:
    if config.teacher is None:
        raise UserError("This recipe needs a teacher. Set teacher to a hub name or a folder.")
    student = run.open_model(config)
    base = config.base if config.teacher == config.model else None
    # A hub name that is resolved already keeps its commit.
    commits = {at.name: at.revision for at in (student.named, student.location) if at.revision == "main"}
    revision = commits.get(config.teacher)
    teacher = recipe.ModelSource(config.teacher, config.trust_remote_code, base=base, revision=revision)
    teacher.check_folder()
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    if differing := sum(theirs.get(token) != index for token, index in ours.items()):
        raise UserError(
            f"The model and the teacher must share a tokenizer, but {differing:,} of the {len(ours):,} "
            f"tokens of {student.name} have another id, or none, in {teacher.name}."
        )
    student.context_length = min(filter(None, (student.context_length, teacher.context_length)), default=None)
    rate = 3e-4 if config.lora else 2e-5
    objective = recipe.Distill(teacher, config.kd_ratio)
    return recipe.training_job(config, run, student, objective, default_lr=rate, lora=config.lora)


RECIPE = Recipe(
    summary="Learn from a teacher model as well as from the data.",
    config=DistillConfig,
    prepare=prepare,
    example=lambda assets: assets.training(assets.chat) | {"teacher": assets.teacher},
)
