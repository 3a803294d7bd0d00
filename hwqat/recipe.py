"""The public API for recipes: all that one may import from hwqat. The built-in recipes keep to it.

The names that need torch are imported on first use. A recipe that uses them as `recipe.NAME`, and only in its
functions, can therefore be listed, and have its keys checked, at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from hwqat.config.schema import (
    SELF,
    EvalData,
    InferenceConfig,
    Lora,
    MakingConfig,
    Name,
    Names,
    Positive,
    Quantization,
    RunConfig,
    Sources,
    TaskConfig,
    TrainData,
    TrainedQuantization,
    TrainingConfig,
)
from hwqat.errors import UserError
from hwqat.running.registry import Job, Recipe, find_recipe, recipe_names

__all__ = [
    "SELF",
    "Batch",
    "Continuation",
    "Distill",
    "EvalData",
    "InferenceConfig",
    "Job",
    "Labels",
    "LanguageModel",
    "LmEvalTasks",
    "Lora",
    "MakingConfig",
    "ModelSource",
    "Name",
    "Names",
    "Objective",
    "Output",
    "Positive",
    "Preference",
    "Quantization",
    "Recipe",
    "Results",
    "RunConfig",
    "RunContext",
    "Sources",
    "Speed",
    "TaskConfig",
    "TextGenerator",
    "TrainData",
    "TrainedQuantization",
    "TrainingConfig",
    "UserError",
    "find_recipe",
    "quantizing_job",
    "recipe_names",
    "token_log_probs",
    "token_loss",
    "training_job",
]

_MODULES = {
    "hwqat.data.batches": ("Batch",),
    "hwqat.evaluation.tasks": ("LmEvalTasks",),
    "hwqat.inference.generation": ("TextGenerator",),
    "hwqat.losses.token_losses": ("token_log_probs", "token_loss"),
    "hwqat.models.prediction": ("LanguageModel",),
    "hwqat.output.folder": ("Output",),
    "hwqat.output.report": ("Continuation", "Results", "Speed"),
    "hwqat.planning.context": ("RunContext",),
    "hwqat.planning.jobs": ("quantizing_job", "training_job"),
    "hwqat.sources.source": ("ModelSource",),
    "hwqat.train.objectives": ("Distill", "Labels", "Objective", "Preference"),
}

if TYPE_CHECKING:
    from hwqat.data.batches import Batch
    from hwqat.evaluation.tasks import LmEvalTasks
    from hwqat.inference.generation import TextGenerator
    from hwqat.losses.token_losses import token_log_probs, token_loss
    from hwqat.models.prediction import LanguageModel
    from hwqat.output.folder import Output
    from hwqat.output.report import Continuation, Results, Speed
    from hwqat.planning.context import RunContext
    from hwqat.planning.jobs import quantizing_job, training_job
    from hwqat.sources.source import ModelSource
    from hwqat.train.objectives import Distill, Labels, Objective, Preference
else:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'hwqat.recipe' has no attribute {name!r}")
