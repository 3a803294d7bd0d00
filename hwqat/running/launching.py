"""Running a recipe on a chosen device: check, plan, then work."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hwqat.backend.facade import Backend
from hwqat.config.loading import given_keys, load_config
from hwqat.config.schema import MakingConfig, Quantization, RunConfig, TrainingConfig
from hwqat.distributed import collectives, world
from hwqat.errors import OnlyConfig, UserError
from hwqat.kernels.device import DeviceContext
from hwqat.machine_errors import explaining
from hwqat.output.folder import Output
from hwqat.output.model_folder import ModelOutput
from hwqat.output.report import PlanRecord, Report, Results
from hwqat.output.sizes_folder import SizesOutput
from hwqat.plan_log import PlanLog
from hwqat.planning.context import RunContext
from hwqat.planning.resume import AlreadyFinished
from hwqat.running.registry import Recipe, find_recipe
from hwqat.running.request import Request
from hwqat.running.several_sizes import SizesJob, each_size
from hwqat.stopwatch import Stopwatch
from hwqat.targets.registry import RUNTIMES
from hwqat.terminal import say

SAVERS = (
    "Lower train.batch_size and raise train.grad_accum alike, set train.activation_checkpointing=true, or "
    "use more devices. --dry-run estimates the memory needed."
)


def launch(
    request: Request, backend: Backend, timing: Stopwatch, dry_run: bool, overwrite: bool, resume: bool
) -> Report:
    recipe, log = find_recipe(request.recipe), PlanLog()
    config = _checked_config(recipe, request, resume)
    _activate(backend, config, joins=not dry_run)
    kind, prepare = ModelOutput if recipe.makes_model else Output, recipe.prepare
    if recipe.makes_model and each_size(config):
        kind, prepare = SizesOutput, partial(SizesJob, recipe)
    with explaining(config.output_dir):
        output = kind(config, request.recipe, overwrite, resume)

    def report(results: Results) -> Report:
        plan = PlanRecord.model_validate(log.for_report())
        return Report(recipe=request.recipe, backend=backend.name, plan=plan, **dict(results))

    savers = SAVERS if isinstance(config, TrainingConfig) else ""
    with explaining(config.output_dir, savers, output.resume_hint), output, _own_randomness(backend):
        output.check()
        context = DeviceContext.for_config(backend, log, config)
        for line in request.notes:
            log.note(line)
        given = given_keys(request.settings, request.overrides)
        try:
            job = prepare(
                config,
                RunContext(request.recipe, replace(context, timing=timing), log, given, dry_run, output),
            )
        except OnlyConfig as lack:
            if not dry_run:
                raise
            log.note(str(lack))
        except AlreadyFinished as finished:
            if not dry_run:
                say(f"The run in {output.folder} is finished, so there is nothing to do.")
                return finished.report
        if output.folder:
            log.decide("output", str(output.folder))
        if dry_run:
            if world.is_lead():
                print(log.show())
            return report(Results())
        output.begin(job.config)
        say(log.show())
        timing.switch("other")
        results = job.run(output)
        return output.finish(report(results.model_copy(update={"stage_seconds": timing.seconds()})))


def _checked_config(recipe: Recipe[RunConfig], request: Request, resume: bool) -> RunConfig:
    config = load_config(recipe.config, request.settings, request.overrides)
    runtime = RUNTIMES.get(config.target) if isinstance(config, MakingConfig) else None
    if runtime and isinstance(config.quant, Quantization) and config.quant.scheme:
        config = load_config(recipe.config, request.settings, request.overrides, runtime.defaults)
    if config.output_dir is None and recipe.makes_model:
        config = config.model_copy(update={"output_dir": f"outputs/{request.recipe}"})
    if resume and not isinstance(config, MakingConfig):
        raise UserError(f"{request.recipe} makes no model, so it has nothing to --resume.")
    if world.size() > 1 and not isinstance(config, TrainingConfig):
        raise UserError(f"{request.recipe} does not train, so it runs on one rank, not {world.size()}.")
    return config


def _activate(backend: Backend, config: RunConfig, joins: bool) -> None:
    """Make the device the current one, and if the run has several ranks and `joins`, meet the others."""
    backend.activate()
    if world.size() > 1 and isinstance(config, TrainingConfig):
        if (carrier := backend.dist_backend(config.sharding.cpu_offload)) is None:
            raise UserError(f"{backend.name} names no process-group backend here, so it runs on one rank.")
        if joins:
            collectives.join(carrier)


@contextmanager
def _own_randomness(backend: Backend) -> Iterator[None]:
    """Give the caller its generators back afterwards. A run seeds torch's, and lm-eval the others."""
    python, numpy, device = random.getstate(), np.random.get_state(), backend.rng_state()
    with torch.random.fork_rng([]):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            backend.set_rng_state(device)
