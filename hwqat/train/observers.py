"""Where each step's metrics go: `metrics.jsonl`, the progress bar, other loggers and the profiler."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from hwqat.backend.facade import Backend
from hwqat.config.schema import Profiler, TrainingConfig
from hwqat.distributed.world import is_lead
from hwqat.errors import UserError
from hwqat.output.metrics import read_row
from hwqat.output.model_folder import ModelOutput
from hwqat.terminal import progress

Metrics = dict[str, Any]
Observer = Callable[[Metrics], object]


def check_observers(config: TrainingConfig, steps: int) -> None:
    for name in config.loggers:
        if find_spec(name) is None:
            remedy = f"Install hwqat with its `{name}` extra."
            raise UserError(f"loggers={name} needs the package {name}. {remedy}")
    profiler = config.profiler
    first_trace = profiler.wait_steps + profiler.warmup_steps + profiler.active_steps
    if profiler.enabled and steps < first_trace:
        raise UserError(
            f"The profiler's wait_steps, warmup_steps and active_steps add up to {first_trace}, "
            f"but the run has {steps} steps."
        )


def log_files(config: TrainingConfig) -> list[str]:
    """Return patterns for what the observers write in the output folder."""
    wanted = {
        "metrics.jsonl": True,
        "tensorboard/events.out.tfevents.*": "tensorboard" in config.loggers,
        "profile/trace_*.json": config.profiler.enabled,
    }
    return [pattern for pattern in wanted if wanted[pattern]]


@contextmanager
def observing(
    config: TrainingConfig, steps: range, output: ModelOutput, backend: Backend
) -> Iterator[Observer]:
    """Yield an observer for the `steps` still to run, counted from 0. Only the lead observes."""
    if not is_lead():
        yield lambda metrics: None
        return
    with ExitStack() as stack:
        for pattern in log_files(config):
            output.ledger.open_log(pattern)
        opening = [_jsonl(output / "metrics.jsonl", steps.start), _bar(steps)]
        if "tensorboard" in config.loggers:
            opening.append(_tensorboard(output / "tensorboard", steps.start))
        if "wandb" in config.loggers:
            opening.append(_wandb(config))
        if config.profiler.enabled:
            opening.append(_profiler(config.profiler, output / "profile", backend))
        observers = [stack.enter_context(one) for one in opening]
        yield lambda metrics: [observe(metrics) for observe in observers]


@contextmanager
def _jsonl(path: Path, done: int) -> Iterator[Observer]:
    """Append each step's row. Rows past the checkpoint are dropped, and so is one that a kill cut short."""
    with path.open("a+b", buffering=0) as file:
        with path.open("rb") as rows:
            kept = takewhile(lambda row: row.endswith(b"\n") and read_row(row).get("step", 0) <= done, rows)
            file.truncate(sum(map(len, kept)))
        yield lambda metrics: file.write(json.dumps(metrics).encode() + b"\n")


@contextmanager
def _bar(steps: range) -> Iterator[Observer]:
    with progress("Training", steps.stop, steps.start) as advance:
        yield lambda row: advance(f"loss {row['loss']:.4f}  {row['tokens_per_second']:,.0f} tokens/s")


def _scalars(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if name != "step" and value is not None}


@contextmanager
def _tensorboard(folder: Path, done: int) -> Iterator[Observer]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder), purge_step=done + 1) as writer:
        yield lambda row: [writer.add_scalar(name, x, row["step"]) for name, x in _scalars(row).items()]


@contextmanager
def _wandb(config: TrainingConfig) -> Iterator[Observer]:
    """Log to W&B. The project, the account and offline mode come from its own environment variables."""
    import wandb

    try:
        session = wandb.init(dir=config.output_dir, config=config.model_dump(mode="json"))
    except wandb.Error as error:
        raise UserError(f"Weights & Biases did not start: {error}") from error
    with session:
        yield lambda metrics: session.log(_scalars(metrics), step=metrics["step"])


@contextmanager
def _profiler(config: Profiler, folder: Path, backend: Backend) -> Iterator[Observer]:
    folder.mkdir(exist_ok=True)
    module, numbers = backend.profiler(), count(1)
    phases = {"wait": config.wait_steps, "warmup": config.warmup_steps, "active": config.active_steps}
    with module.profile(
        activities=backend.profiler_activities(),
        schedule=module.schedule(**phases, repeat=config.cycles),
        on_trace_ready=lambda done: done.export_chrome_trace(str(folder / f"trace_{next(numbers)}.json")),
        record_shapes=config.record_shapes,
        profile_memory=config.profile_memory,
        with_stack=config.with_stack,
    ) as profiler:
        yield lambda metrics: profiler.step()
