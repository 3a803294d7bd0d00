"""Ways to train that differ in what they hold: with the teacher or without, all weights or only scales."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from hwqat.config.schema import TrainingConfig
from hwqat.errors import UserError
from hwqat.models.prediction import LanguageModel
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.train.objectives import Distill, Objective

TOP_K, LEARN = "train.teacher_top_k", "quant.learn"
USUAL_TOP_K = 64


@dataclass(frozen=True)
class Method:
    config: TrainingConfig
    setup: ModelSetup
    objective: Objective

    @classmethod
    def of(cls, config: TrainingConfig, setup: ModelSetup, objective: Objective) -> "Method":
        method = cls(config, setup, objective).under({})
        if config.train.teacher_top_k and not method._may_store_teacher:
            raise UserError(f"{TOP_K} has no effect, because this run does not distill from a teacher.")
        if method.setup.fixes_codes and (obstacle := method._obstacle_to_fixed_codes):
            raise UserError(f"{LEARN}=scales cannot work with {obstacle}.")
        return method

    def under(self, settings: Mapping[str, object]) -> "Method":
        """`settings` go by SECTION.KEY."""
        config = self.config
        for key, value in settings.items():
            section, _, name = key.partition(".")
            changed = getattr(config, section).model_copy(update={name: value})
            config = config.model_copy(update={section: changed})
        setup = replace(self.setup, fixes_codes=config.trained_quant.learn == "scales")
        return Method(config, setup, self.objective)

    def lighter(self) -> Iterator[dict[str, object]]:
        """The settings of those that hold less, from the best to the worst."""
        stored: dict[str, object] = {}
        if self._may_store_teacher and not self.config.train.teacher_top_k:
            stored = {TOP_K: USUAL_TOP_K}
            yield stored
        if not (self.setup.fixes_codes or self._obstacle_to_fixed_codes):
            yield {LEARN: "scales"}
            if stored:
                yield {LEARN: "scales"} | stored

    @property
    def is_light(self) -> bool:
        return bool(self.setup.fixes_codes or self.config.train.teacher_top_k)

    @property
    def frozen(self) -> ModelSetup | None:
        """The model that the objective consults."""
        setup, teacher = self.setup, self.objective.teacher
        if teacher:
            return ModelSetup(teacher, setup.context, setup.context.dtype, setup.sharding, frozen=True)
        return replace(setup, frozen=True) if self.objective.needs_reference else None

    @cached_property
    def skeletons(self) -> tuple[LanguageModel, LanguageModel | None]:
        """The models that a step holds."""
        trained, frozen = self.setup.rehearse(), self.frozen.rehearse() if self.frozen else None
        return trained, None if self.config.train.teacher_top_k else frozen

    @property
    def _may_store_teacher(self) -> bool:
        return type(self.objective) is Distill  # a subclass may ask the teacher anything

    @property
    def _obstacle_to_fixed_codes(self) -> str | None:
        if self.setup.lora:
            return "adapters, which change the codes"
        if not self.setup.calibration_tokens:
            return "rounding to nearest: it is calibration that chooses the codes"
        return None if self.config.train.master_weights else "train.master_weights=false: scales are fp32"
