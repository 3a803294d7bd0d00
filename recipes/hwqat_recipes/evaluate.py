"""Perplexity and exact match on a file, and lm-eval's tasks."""

from __future__ import annotations

from hwqat import recipe
from hwqat.recipe import SELF, EvalData, InferenceConfig, Positive, Recipe, TaskConfig, UserError


class EvalConfig(TaskConfig, InferenceConfig):
    batch_size: Positive = 8
    """lm-eval's batch size."""
    max_length: Positive | None = None
    """Tokens that lm-eval gives the model at once. null: the model's context."""
    data: EvalData = EvalData(max_eval_tokens=None)


class EvalJob:
    def __init__(self, config: EvalConfig, run: recipe.RunContext) -> None:
        if not (config.tasks or config.data.eval):
            raise UserError("Say what to measure: data.eval=FILE for perplexity, or tasks=NAME for lm-eval.")
        if not config.tasks and (config.limit or config.include_path or config.max_length or config.chat):
            raise UserError(
                "limit, include_path, max_length and chat are for tasks. For perplexity, see the data keys."
            )
        if SELF in (config.data.eval if isinstance(config.data.eval, list) else [config.data.eval]):
            raise UserError("data.eval=self would measure the model on its own text. Give a file.")
        self.config = config
        self._run = run
        self._source = run.open_model(config, config.adapter)
        if config.chat and not self._source.tokenizer.chat_template:
            raise UserError(f"chat=true needs a chat template, and {self._source.name} has none.")
        self._data = run.open_data(config.data, self._source) if config.data.eval else None
        self._tasks = recipe.LmEvalTasks(config.tasks, config.include_path, run.log) if config.tasks else None

    def run(self, output: recipe.Output) -> recipe.Results:
        config, model = self.config, self._run.load_model(self._source)
        options = config.limit, config.batch_size, config.max_length, config.chat, config.seed
        return recipe.Results(
            quality=self._run.measure(model, self._data) if self._data else None,
            tasks=self._tasks.run(model, self._source.tokenizer, *options) if self._tasks else None,
        )


RECIPE = Recipe(
    summary="Measure perplexity and exact match on a file, or run lm-eval tasks.",
    config=EvalConfig,
    prepare=EvalJob,
    example=lambda assets: assets.measuring() | {"model": assets.quantized},
    makes_model=False,
)
