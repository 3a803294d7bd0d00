"""A run with several sizes: the recipe is planned for each, and they then run one after another."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from hwqat.config.loading import with_values
from hwqat.config.schema import Quantization, RunConfig
from hwqat.distributed import collectives
from hwqat.errors import OnlyConfig, UserError
from hwqat.output.folder import Output
from hwqat.output.model_folder import ModelOutput
from hwqat.output.report import PlanRecord, Report, Results
from hwqat.output.sizes_folder import SizesOutput
from hwqat.pipeline.job import ModelJob
from hwqat.plan_log import PlanLog
from hwqat.planning.context import RunContext
from hwqat.planning.disk import DiskPlan
from hwqat.planning.duration import log_time
from hwqat.planning.resume import AlreadyFinished, earlier_run
from hwqat.running.registry import Job, Recipe
from hwqat.terminal import say


def each_size(config: RunConfig) -> dict[str, RunConfig]:
    """Return a config for each size of a list, by the name of its folder. Without a list there are none."""
    quant = config.quant
    if isinstance(quant, Quantization) and isinstance(quant.size, list):
        settings: dict[str, dict[str, object]] = {
            _size_name(size): {"quant.size": size} for size in quant.size
        }
    elif isinstance(quant, Quantization) and isinstance(quant.bits, list):
        settings = {f"{_digits(bits)}bpw": {"quant.bits": bits} for bits in quant.bits}
    else:
        return {}
    return {
        name: with_values(config, own).model_copy(
            update={"output_dir": str(Path(config.output_dir or "", name))}
        )
        for name, own in settings.items()
    }


def _size_name(size: int) -> str:
    return f"{_digits(size / 1e9)}GB" if size >= 1e9 else f"{_digits(size / 1e6)}MB"


def _digits(number: float) -> str:
    return f"{Decimal(repr(number)).normalize():f}"


@dataclass(frozen=True)
class _Size:
    output: ModelOutput
    log: PlanLog
    work: Job | Report | None
    """What is left to do, or the report of a finished size. None if the model has only a config."""


class SizesJob:
    def __init__(self, recipe: Recipe[RunConfig], config: RunConfig, run: RunContext) -> None:
        """Plan every size, so that none is refused after another has taken its time."""
        output = run.output
        assert isinstance(output, SizesOutput)
        self.config, self._recipe, self._run, self._output = config, recipe, run, output
        configs = each_size(config)
        own = self._own_size(configs) if output.resume and collectives.on_lead(output.holds_one_size) else {}
        self._sizes = {name: own.get(name) or self._planned(one) for name, one in configs.items()}
        self._machine = dict(run.log.decisions), list(run.log.notes)
        self._log_plan()
        if others := [name for name in collectives.on_lead(output.sizes) if name not in configs]:
            run.log.note(
                f"These sizes stay in the folder, but are not reported or published: {', '.join(others)}."
            )
        if any(size.work is None for size in self._sizes.values()):
            raise OnlyConfig(
                f"{config.model} has no tokenizer and no weights, so no model can be made of it."
            )

    def run(self, output: Output) -> Results:
        reports = {name: self._made(name, size) for name, size in self._sizes.items()}
        warnings = [f"{name}: {line}" for name, one in reports.items() for line in one.warnings or ()]
        return Results(
            sizes={name: _results(one) for name, one in reports.items()}, warnings=warnings or None
        )

    def _planned(self, config: RunConfig, is_checked: bool = False) -> _Size:
        parent, log = self._output, PlanLog()
        output = parent.enter_context(
            ModelOutput(config, parent.recipe, parent.overwrite, parent.resume, parent)
        )
        if not is_checked:
            output.check()
        try:
            return _Size(
                output, log, self._recipe.prepare(config, replace(self._run, log=log, output=output))
            )
        except OnlyConfig:
            return _Size(output, log, None)
        except AlreadyFinished as finished:
            if (target := finished.report.target) and not Path(target.path).exists():
                raise UserError(
                    f"{target.path} is gone. To make that size again, delete {output.folder}."
                ) from None
            return _Size(output, log, finished.report)

    def _own_size(self, configs: Mapping[str, RunConfig]) -> dict[str, _Size]:
        """Return the run with one size that the folder holds, which is to move into a folder of its own."""
        earlier = earlier_run(self._run, trains=True)
        had = earlier.identity.settings["quant"] if earlier else {}
        for name, config in configs.items():
            if all(had.get(key) == getattr(config.quant, key) for key in ("size", "bits")):
                size = self._planned(config.model_copy(update={"output_dir": self.config.output_dir}), True)
                if isinstance(size.work, Report):
                    self._output.plan_move(name)
                    return {name: replace(size, output=ModelOutput(config, self._output.recipe))}
        raise UserError(
            f"{self._output.folder} holds a run with one size. To add others, it must be finished, and the "
            "list must have its size. Otherwise choose another output_dir, or pass --overwrite."
        )

    def _log_plan(self) -> None:
        """Write what the sizes have in common once, and anything else for each."""
        log, sizes = self._run.log, self._sizes
        logs = {name: size.log for name, size in sizes.items() if not isinstance(size.work, Report)}
        logs = logs or {name: size.log for name, size in sizes.items()}
        log.decide(
            "sizes",
            ", ".join(name + " (finished)" * isinstance(one.work, Report) for name, one in sizes.items()),
        )
        for topic in dict.fromkeys(topic for own in logs.values() for topic in own.decisions):
            said = {name: own.decisions[topic] for name, own in logs.items() if topic in own.decisions}
            is_common = len(said) == len(logs) and len(set(said.values())) == 1
            lines = (text if is_common else f"{name}: {text}" for name, text in said.items())
            log.decide(topic, "\n".join(dict.fromkeys(lines)))
        for line in (line for own in logs.values() for line in own.notes):
            log.note(line)
        if jobs := [size.work for size in sizes.values() if isinstance(size.work, ModelJob)]:
            log_time([job.seconds for job in jobs], log)
            DiskPlan.of_sizes([job.disk_bytes for job in jobs], self._output).settle(log, self._run.is_dry)

    def _made(self, name: str, size: _Size) -> Report:
        """Return the size's report, once its run is finished."""
        job, output, context = size.work, size.output, self._run.context
        if isinstance(job, Report):
            finished = collectives.on_lead(output.finished_run)
            return finished[1] if finished else job  # it may have moved
        assert job is not None
        say(f"Making {name}")
        size.log.show()
        output.begin(job.config)
        before = context.timing.seconds()
        results = job.run(output)
        spent = {
            stage: round(now - before.get(stage, 0), 3) for stage, now in context.timing.seconds().items()
        }
        decisions, notes = self._machine
        plan = PlanRecord(decisions=decisions | size.log.decisions, notes=notes + size.log.notes)
        seconds = {"stage_seconds": {stage: one for stage, one in spent.items() if one}}
        with output:
            return output.finish(
                Report(
                    recipe=output.recipe, backend=context.backend.name, plan=plan, **dict(results) | seconds
                )
            )


def _results(report: Report) -> Results:
    return Results(
        **{key: value for key, value in report if key in Results.model_fields and key != "published"}
    )
