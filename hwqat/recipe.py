"""The public API for recipes: all that one may import from hwqat. The built-in recipes keep to it."""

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
    TrainData,
    TrainedQuantization,
    TrainingConfig,
)
from hwqat.data.batches import Batch
from hwqat.errors import UserError
from hwqat.evaluation.tasks import LmEvalTasks
from hwqat.inference.generation import TextGenerator
from hwqat.losses.token_losses import token_log_probs, token_loss
from hwqat.models.prediction import LanguageModel
from hwqat.output.folder import Output
from hwqat.output.report import Continuation, Results, Speed
from hwqat.planning.context import RunContext
from hwqat.planning.jobs import quantizing_job, training_job
from hwqat.running.registry import Job, Recipe, find_recipe, recipe_names
from hwqat.sources.source import ModelSource
from hwqat.train.objectives import Distill, Labels, Objective, Preference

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
