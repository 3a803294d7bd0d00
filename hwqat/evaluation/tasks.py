"""EleutherAI's lm-eval, on a model that hwqat has loaded."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import DEFAULT, patch

from hwqat.config.schema import TaskConfig
from hwqat.errors import UserError, suggestion
from hwqat.models.prediction import LanguageModel
from hwqat.output.manifest import measure_file
from hwqat.output.report import TaskScores
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource

BATCH_SIZE = 8


class LmEvalTasks:
    def __init__(self, tasks: Sequence[str], include_path: str | None, log: PlanLog) -> None:
        """Find the tasks, and load none of their data yet."""
        if find_spec("lm_eval") is None:
            raise UserError("tasks needs the package lm-eval. Install hwqat with its `eval` extra.")
        from lm_eval.tasks import TaskManager

        if include_path and not Path(include_path).is_dir():
            raise UserError(f"include_path={include_path} is not a folder.")
        folders = [name for name in tasks if Path(name).is_dir()]
        named = [name for name in tasks if name not in folders]
        own = [*folders, *filter(None, [include_path])]
        self._manager = TaskManager(include_path=own, include_defaults=False)
        if any(name not in self._manager.all_tasks and not Path(name).is_file() for name in named):
            self._manager = TaskManager(include_path=own)  # indexing its thousands of tasks takes seconds
        for name in named:
            if name not in self._manager.all_tasks and not Path(name).is_file():
                hint = suggestion(name, self._manager.all_tasks)[:200]
                raise UserError(f"lm-eval has no task {name}. {hint}")
        for folder in folders:
            found = TaskManager(include_path=folder, include_defaults=False).all_subtasks
            if not found:
                raise UserError(f"{folder} holds no lm-eval task file.")
            named += found
        self._tasks = named
        files = [file for name in (*tasks, *own) for file in _task_files(Path(name))]
        self.fingerprint = named, [measure_file(file) for file in files]
        """What tells these tasks from others: their names, and the checksums of the user's task files."""
        log.decide("tasks", ", ".join(named))

    def run(
        self,
        model: LanguageModel,
        tokenizer: Any,
        limit: int | None,
        batch_size: int,
        max_length: int | None,
        chat: bool,
        seed: int,
    ) -> TaskScores:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        model.context.backend.seed(seed)
        # lm-eval opens an autocast of its own around each pass.
        mixed = model.context.dtype if model.context.dtype.itemsize < 4 else None
        wrapped = HFLM(
            pretrained=model.module,
            tokenizer=tokenizer,
            batch_size=batch_size,
            max_length=max_length,
            mixed_precision_dtype=mixed,
        )
        try:
            # lm-eval would describe the machine and the working folder's repository, with git's errors.
            without_git = patch.multiple("lm_eval.evaluator", get_git_commit_hash=str, add_env_info=DEFAULT)
            # Each rank runs all the examples, and lm-eval would keep the scores from all but the first.
            as_first = patch.dict(os.environ, LOCAL_RANK="0")
            with redirect_stdout(sys.stderr), without_git, as_first:
                outcome = simple_evaluate(
                    model=wrapped,
                    tasks=self._tasks,
                    task_manager=self._manager,
                    limit=limit,
                    apply_chat_template=chat,
                    log_samples=False,
                    torch_random_seed=None,
                )
        except OSError as error:  # which a missing file, an unknown data set and a dead network all are
            names = ", ".join(self._tasks)
            raise UserError(f"lm-eval could not load the data of {names}: {error}") from error
        return {
            task: {
                name.removesuffix(",none"): float(value)
                for name, value in metrics.items()
                if "," in name and isinstance(value, int | float)
            }
            for task, metrics in outcome["results"].items()
        }


@dataclass(frozen=True)
class PlannedTasks:
    """The tasks that a config asks for, with its settings for them."""

    tasks: LmEvalTasks
    config: TaskConfig

    @classmethod
    def of(cls, config: TaskConfig, source: ModelSource, log: PlanLog) -> "PlannedTasks | None":
        if not config.tasks:
            if config.limit or config.include_path or config.chat:
                raise UserError("limit, include_path and chat have no effect without tasks.")
            return None
        if config.chat and not source.tokenizer.chat_template:
            raise UserError(f"chat=true needs a chat template, and {source.name} has none.")
        return cls(LmEvalTasks(config.tasks, config.include_path, log), config)

    @property
    def fingerprint(self) -> object:
        return self.tasks.fingerprint, self.config.limit, self.config.chat, self.config.seed

    def run(self, model: LanguageModel, tokenizer: Any) -> TaskScores:
        config = self.config
        with model.context.stage("tasks"):
            return self.tasks.run(model, tokenizer, config.limit, BATCH_SIZE, None, config.chat, config.seed)


def _task_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(path.glob("**/*.yaml"))
