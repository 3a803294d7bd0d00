"""Running a recipe: check, plan, then work. Torch is imported only once a run starts."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hwqat.backend.discovery import select
from hwqat.distributed import world
from hwqat.errors import OnlyConfig, UserError
from hwqat.machine_errors import explaining
from hwqat.plan_log import PlanLog
from hwqat.running.registry import find_recipe
from hwqat.signals import stopping_at_once
from hwqat.stopwatch import Stopwatch
from hwqat.terminal import ignoring_broken_stderr, say

if TYPE_CHECKING:
    from hwqat.backend.facade import Backend
    from hwqat.output.report import Report

SAVERS = (
    "Lower train.batch_size and raise train.grad_accum alike, set train.activation_checkpointing=true, or "
    "use more devices. --dry-run estimates the memory needed."
)


def run(
    recipe: str,
    device: str | None = None,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    overrides: Sequence[str] = (),
    dry_run: bool = False,
    overwrite: bool = False,
    resume: bool = False,
) -> Report:
    """Run a recipe as `hwqat run` does, and return its report.

    `config` is a mapping, with nested or dotted keys, a YAML file of hwqat's or torchtune's, or a ready
    config's name; `overrides` are `KEY=VALUE`. `device` is `auto` unless a torchtune config names one.
    A dry run prints the plan and reports only that. Raises `UserError` or `RunError`, and after SIGINT,
    SIGTERM or SIGHUP a `KeyboardInterrupt`. Under torchrun or srun, call it on every rank.
    """
    timing = Stopwatch("start-up")
    from hwqat.running.request import read_request

    request = read_request(recipe, config, overrides)
    recipe, resume = request.recipe, resume or request.resume
    try:  # before torch is imported, so that a vendor's package cannot break that
        backend = _select_for_rank(device or request.device or "auto")
    except UserError as error:
        if device or not request.device:
            raise
        raise UserError(
            f"{error}\nThe config says device: {request.device}. --device auto wins over that."
        ) from None

    from hwqat.config.loading import given_keys, load_config
    from hwqat.config.schema import MakingConfig, Quantization, TrainingConfig
    from hwqat.distributed import collectives
    from hwqat.kernels.device import DeviceContext
    from hwqat.output.folder import Output
    from hwqat.output.report import PlanRecord, Report, Results
    from hwqat.pipeline.job import ModelJob
    from hwqat.pipeline.timing import note_time
    from hwqat.planning.context import RunContext
    from hwqat.planning.resume import resumed
    from hwqat.targets.registry import RUNTIMES

    chosen = find_recipe(recipe)
    settings = load_config(chosen.config, request.settings, request.overrides)
    runtime = RUNTIMES.get(settings.target) if isinstance(settings, MakingConfig) else None
    if runtime and isinstance(settings.quant, Quantization) and settings.quant.scheme:
        settings = load_config(chosen.config, request.settings, request.overrides, runtime.defaults)
    if settings.output_dir is None and chosen.makes_model:
        settings = settings.model_copy(update={"output_dir": f"outputs/{recipe}"})
    if resume and not isinstance(settings, MakingConfig):
        raise UserError(f"{recipe} makes no model, so it has nothing to --resume.")
    if world.size() > 1 and not isinstance(settings, TrainingConfig):
        raise UserError(f"{recipe} does not train, so it runs on one rank, not {world.size()}.")
    backend.activate()
    if world.size() > 1:
        carrier = backend.dist_backend(settings.sharding.cpu_offload)
        if carrier is None:
            raise UserError(f"{backend.name} names no process-group backend here, so it runs on one rank.")
        if not dry_run:
            collectives.join(carrier)
    with explaining(settings.output_dir):
        output = Output(settings, recipe, chosen.makes_model, overwrite, resume)
    log = PlanLog()
    context = DeviceContext.open(backend, log, settings.dtype, native=settings.quant.kernels == "auto")
    context = replace(context, timing=timing)
    for line in request.notes:
        log.note(line)

    def report(results: Results) -> Report:
        record = PlanRecord.model_validate(log.for_report())
        return Report(recipe=recipe, backend=backend.name, plan=record, **dict(results))

    def only_plan() -> Report:
        if world.is_lead():
            print(log.show())
        return report(Results())

    failures = explaining(output.folder, SAVERS * isinstance(settings, TrainingConfig), output.resume_hint)
    with stopping_at_once(), ignoring_broken_stderr(), failures, _own_randomness(backend):
        try:
            given = given_keys(request.settings, request.overrides)
            job = chosen.prepare(settings, RunContext(recipe, context, log, given, dry_run))
        except OnlyConfig as lack:
            if not dry_run:
                raise
            log.note(str(lack))
            return only_plan()
        if isinstance(job, ModelJob):
            note_time(job)
        if output.folder:
            log.decide("output", str(output.folder))
        with nullcontext() if dry_run else output.lock():
            left = resumed(job, output) if resume and isinstance(job, ModelJob) else job
            if isinstance(left, Report) and not dry_run:
                say(f"The run in {output.folder} is finished, so there is nothing to do.")
                return left
            plan = left.training if isinstance(left, ModelJob) else None
            left.reserve(output) if isinstance(left, ModelJob) else output.reserve(["adapter"])
            if dry_run or isinstance(left, Report):
                return only_plan()
            goes_on = isinstance(left, ModelJob) and not overwrite and left.goes_on_with_stages(output)
            if goes_on:
                log.decide("resume", "from the stages that are finished")
            output.begin(left.config, plan.resumed.progress.step if plan and plan.resumed else 0, goes_on)
            say(log.show())
            identity = left.identity.model_dump(mode="json") if isinstance(left, ModelJob) else None
            timing.switch("other")
            results = left.run(output).model_copy(update={"stage_seconds": timing.seconds()})
            return output.finish(report(results), identity)


@contextmanager
def _own_randomness(backend: Backend) -> Iterator[None]:
    """A run seeds torch's generators, and lm-eval Python's and NumPy's. The caller gets its own back."""
    import numpy as np
    import torch

    python, numpy, device = random.getstate(), np.random.get_state(), backend.rng_state()
    with torch.random.fork_rng([]):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            backend.set_rng_state(device)


def _select_for_rank(device: str) -> Backend:
    """Each rank of a machine takes the device with its number. Ranks on the host share it."""
    backend = select(device)
    if world.size() == 1 or backend.device.index is None:
        return backend
    if ":" in device:
        raise UserError(f"--device {device} names one device for several ranks. Use --device {backend.name}.")
    # Slurm may show each task only its own device.
    alone = world.started_by_srun() and len(backend.probe.devices) == 1
    return backend if alone else select(f"{backend.name}:{world.local_rank()}")
