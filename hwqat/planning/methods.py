"""Ways to train that differ in what they hold: with the teacher or without, all weights or only scales."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from hwqat.config.loading import with_values
from hwqat.config.schema import TrainingConfig
from hwqat.errors import UserError
from hwqat.grids.schemes import grid_of
from hwqat.models.prediction import LanguageModel
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.pipeline.training_plan import TrainingPlan
from hwqat.plan_log import PlanLog
from hwqat.train.block_options import BlockOptions
from hwqat.train.objectives import Distill, Objective
from hwqat.train.optimizer import OptimizerPlan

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
        if method.setup.fixes_codes and (obstacle := obstacle_to_fixed_codes(config, setup)):
            raise UserError(f"{LEARN}={method.setup.learn} cannot work with {obstacle}.")
        if method.setup.learn == "gains" and not has_learnable_scales(setup):
            raise UserError(
                f"{LEARN}=gains finds nothing to train, since this scheme's scales are too coarse."
            )
        return method

    def under(self, settings: Mapping[str, object], setup: ModelSetup | None = None) -> "Method":
        """Return the method with other settings, which go by SECTION.KEY, and perhaps another setup."""
        config = with_values(self.config, settings)
        method = Method(
            config, replace(setup or self.setup, learn=config.trained_quant.learn), self.objective
        )
        if not settings and "skeletons" in vars(self):
            vars(method)["skeletons"] = self.skeletons  # which take long to build
        return method

    def plan(self, log: PlanLog) -> TrainingPlan:
        """Return how it trains on this backend, or refuse what cannot work there."""
        config, context, model = self.config, self.setup.context, self.skeletons[0].module
        if count := config.train.teacher_top_k:
            log.decide("objective", f"{self.objective}, whose {count} likeliest tokens are stored")
        dtype = next(parameter.dtype for parameter in model.parameters() if parameter.requires_grad)
        quant, learns_units = self.setup.quant, self.setup.learn == "units"
        vector_unit = grid_of(quant.assignment.main).gain_unit if quant and learns_units else None
        optimizer = OptimizerPlan(config, dtype, context, log, vector_unit)
        options = BlockOptions(config, model, context, log)
        return TrainingPlan(config, self.objective, self.frozen, optimizer, options)

    @property
    def trained_parameters(self) -> int:
        return sum(one.numel() for one in self.skeletons[0].module.parameters() if one.requires_grad)

    def lighter(self) -> Iterator[dict[str, object]]:
        """Yield the settings of methods that hold less, from the best to the worst."""
        stored: dict[str, object] = {}
        if self._may_store_teacher and not self.config.train.teacher_top_k:
            stored = {TOP_K: USUAL_TOP_K}
            yield stored
        if not (self.setup.fixes_codes or obstacle_to_fixed_codes(self.config, self.setup)):
            yield {LEARN: "scales"}
            if stored:
                yield {LEARN: "scales"} | stored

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
        trained, frozen = self.setup.skeleton(), self.frozen.skeleton() if self.frozen else None
        return trained, None if self.config.train.teacher_top_k else frozen

    @property
    def _may_store_teacher(self) -> bool:
        return type(self.objective) is Distill  # a subclass may ask the teacher anything


def has_learnable_scales(setup: ModelSetup) -> bool:
    schemes = setup.quant.assignment.of_role("linear").values() if setup.quant else ()
    return any(grid_of(scheme).learns_scales for scheme in schemes)


def obstacle_to_fixed_codes(config: TrainingConfig, setup: ModelSetup) -> str | None:
    if setup.lora:
        return "adapters, which change the codes"
    if not setup.calibration_tokens:
        return "rounding to nearest: it is calibration that chooses the codes"
    return None if config.train.master_weights else "train.master_weights=false: scales are fp32"
