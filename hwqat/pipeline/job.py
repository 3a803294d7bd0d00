"""The one pipeline of every recipe that makes a model, whether it trains or only quantizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from hwqat.config.schema import MakingConfig
from hwqat.output.folder import Output
from hwqat.output.model_folder import ModelOutput
from hwqat.output.report import Results, Stage
from hwqat.pipeline.answering import float_endings, with_answers
from hwqat.pipeline.measuring import Candidate, load_data, load_float, measure_float, validate_rounding
from hwqat.pipeline.publishing import publish
from hwqat.pipeline.quantizing import (
    allocate_bits,
    calibrate,
    measure_sensitivity,
    round_to_nearest,
    save_calibrated,
)
from hwqat.pipeline.run import Lazy, Run, RunPlan
from hwqat.pipeline.task_scores import float_tasks
from hwqat.pipeline.training import train
from hwqat.pipeline.verdict import best


def make_model(run: Run) -> Results:
    """Make each model that the plan asks for, and publish the best.

    A `Lazy` stage runs when a later one first needs it, so a resumed run does not calibrate again.
    """
    float_model = Lazy(load_float, run)
    data = load_data(run, float_model)
    endings = float_endings(run, float_model)
    tasks = float_tasks(run, float_model)
    reference = measure_float(run, data, float_model)
    sensitivity = Lazy(measure_sensitivity, run, data)
    run = allocate_bits(run, data, sensitivity)
    calibration = Lazy(calibrate, run, data, sensitivity)
    stages: dict[Stage, Callable[[], Candidate]] = {
        "ptq": partial(round_to_nearest, run, reference),
        "calibrated": partial(save_calibrated, run, reference, data, calibration),
        "trained": lambda: train(run, reference, with_answers(run, data, candidates), calibration),
    }
    candidates: dict[Stage, Candidate] = {}
    for name in run.plan.stages:
        candidates[name] = stages[name]()
    candidates = validate_rounding(run, reference, candidates)
    return publish(run, reference, candidates, best(candidates), endings, tasks)


@dataclass(frozen=True)
class ModelJob:
    plan: RunPlan
    check_disk: Callable[[], None] = lambda: None
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The estimate, by stage."""
    disk_bytes: Mapping[str, float] = field(default_factory=dict)
    """The most that it writes, by what holds it."""

    @property
    def config(self) -> MakingConfig:
        return self.plan.config

    def run(self, output: Output) -> Results:
        assert isinstance(output, ModelOutput)
        run = Run.start(self.plan, output)
        self.check_disk()  # again, now that any download has taken its room
        return make_model(run)
