"""Perplexity on a file, and lm-eval's tasks."""

from hwqat.config.schema import SELF, EvalData, InferenceConfig, Name, Names, Positive
from hwqat.data.splits import source_names
from hwqat.errors import UserError
from hwqat.evaluation.perplexity import Yardstick
from hwqat.evaluation.tasks import Harness
from hwqat.kernels.device import Plan
from hwqat.layers.packed import weight_bytes
from hwqat.models.prediction import LanguageModel
from hwqat.output.folder import Output
from hwqat.output.report import Quality, Results
from hwqat.pipeline.stages import open_data, open_model
from hwqat.recipe import Recipe


class EvalConfig(InferenceConfig):
    tasks: Names = []
    """lm-eval tasks, by name or YAML file, or a folder of task files to run them all."""
    include_path: Name | None = None
    """A folder of your own task files, from which `tasks` may name some."""
    limit: Positive | None = None
    """Examples of each task at most."""
    batch_size: Positive = 8
    """lm-eval's batch size."""
    max_length: Positive | None = None
    """Tokens that lm-eval gives the model at once. null: the model's context."""
    chat: bool = False
    """Put lm-eval's prompts in the model's chat template."""
    data: EvalData = EvalData(max_eval_tokens=None)


class EvalJob:
    def __init__(self, config: EvalConfig, plan: Plan) -> None:
        if not (config.tasks or config.data.eval):
            raise UserError("Say what to measure: data.eval=FILE for perplexity, or tasks=NAME for lm-eval.")
        if not config.tasks and (config.limit or config.include_path or config.max_length or config.chat):
            raise UserError(
                "limit, include_path, max_length and chat are for tasks. For perplexity, see the data keys."
            )
        if SELF in source_names(config.data.eval):
            raise UserError("data.eval=self would measure the model on its own text. Give a file.")
        self.config = config
        self._plan = plan
        self._source = open_model(config, plan, config.adapter)
        if config.chat and not self._source.tokenizer.chat_template:
            raise UserError(f"chat=true needs a chat template, and {self._source.name} has none.")
        self._data = open_data(config.data, self._source, plan) if config.data.eval else None
        self._harness = Harness(config.tasks, config.include_path, plan) if config.tasks else None

    def run(self, output: Output) -> Results:
        config = self.config
        model = self._source.load_for_inference(self._plan, config.quant.kernels == "auto")
        quality = tasks = None
        if self._data:
            yardstick = Yardstick(self._data.held_out)
            score = yardstick.measure(LanguageModel(model, self._plan), weight_bytes(model))
            quality = Quality(data=self._data.description, tokens=yardstick.tokens, result=score)
        if self._harness:
            tasks = self._harness.run(
                model,
                self._source.tokenizer,
                config.limit,
                config.batch_size,
                config.max_length,
                config.chat,
                config.seed,
            )
        return Results(quality=quality, tasks=tasks)


RECIPE = Recipe(
    summary="Measure perplexity on a file, or run lm-eval tasks.",
    config=EvalConfig,
    prepare=EvalJob,
    example=lambda assets: assets.measuring() | {"model": assets.quantized},
    makes_model=False,
)
