"""`--resume`: the job that goes on with a folder's run, unless that run is finished or is another one."""

from dataclasses import replace
from typing import Any

from hwqat.data.splits import SELF_ROWS
from hwqat.distributed import collectives, world
from hwqat.errors import UserError
from hwqat.output.folder import Output
from hwqat.output.report import Report
from hwqat.pipeline.job import ModelJob
from hwqat.train.checkpoints import newest_checkpoint
from hwqat.train.identity import BATCH, Identity


def resumed(job: ModelJob, output: Output) -> ModelJob | Report:
    """The job that continues from the newest whole checkpoint, or the report if nothing is left to do."""
    log, job = job.planned_in.log, replace(job, resuming=True)
    checkpoint, finished = newest_checkpoint(output, log.note), collectives.on_lead(output.finished_run)
    if job.training is None:
        return _without_training(job, checkpoint.run if checkpoint else None, finished, output)
    if checkpoint:
        then, method = checkpoint.run, checkpoint.method
    elif finished:
        then, method = Identity.model_validate(finished[0]), None
    else:
        if staged := output.stages_run():
            _check_recipe(Identity.model_validate(staged), output)
        log.decide("resume", "there is no checkpoint yet, so the run starts from its first step")
        return job
    job = _as_it_began(job, then, method == 1, output)
    plan = job.training
    assert plan is not None
    if finished and plan.steps == then.steps and (not checkpoint or checkpoint.progress.step == plan.steps):
        log.decide("resume", "the run is finished, so there is nothing to do")
        return finished[1]
    if not checkpoint:
        raise UserError(
            f"{output.folder} holds a finished run of {then.steps:,} steps, and no checkpoint to resume "
            "from. Choose another output_dir, or pass --overwrite."
        )
    config = plan.config
    if config.optimizer.in_backward and plan.rows_per_step > world.size() * config.train.batch_size:
        raise UserError(
            f"optimizer.in_backward needs each step's {plan.rows_per_step} rows in one pass. "
            "Raise train.batch_size to hold them, or turn it off."
        )
    log.decide("resume", f"after step {checkpoint.progress.step:,}")
    for line in then.consequences(job.identity, job.changes(then)):
        log.note(line)
    return replace(job, training=replace(plan, resumed=checkpoint))


def _without_training(
    job: ModelJob, trained: Identity | None, finished: tuple[dict[str, Any], Report] | None, output: Output
) -> ModelJob | Report:
    """Stages are newer than anything else in the folder: their run was told to overwrite that."""
    staged = output.stages_run()
    record = staged or (finished and finished[0])
    if not (then := Identity.model_validate(record) if record else trained):
        job.planned_in.log.decide("resume", "no stage is finished yet, so the run starts from its first")
        return job
    _check_recipe(then, output)
    _check_same_run(then, job, job.changes(then), output)
    if finished and not staged:
        job.planned_in.log.decide("resume", "the run is finished, so there is nothing to do")
        return finished[1]
    return job


def _check_recipe(then: Identity, output: Output) -> None:
    if then.recipe != output.recipe:
        raise UserError(f"{output.folder} holds a run of {then.recipe}, which {output.recipe} cannot resume.")


def _check_same_run(
    then: Identity, job: ModelJob, changed: dict[str, tuple[Any, Any]], output: Output
) -> None:
    if conflicts := then.conflicts(job.identity, changed):
        raise UserError(
            "--resume cannot continue with changes that would alter the result:\n"
            + "".join(f"  {line}\n" for line in conflicts)
            + f"--config {output / 'config.yaml'} gives the run's own settings, and --overwrite starts again."
        )


def _as_it_began(job: ModelJob, then: Identity, first_method: bool, output: Output) -> ModelJob:
    """With what the earlier start settled. Refuses whatever would make it another run."""
    log, plan, data = job.planned_in.log, job.training, job.as_read
    assert plan is not None
    assert data is not None
    config = plan.config
    _check_recipe(then, output)
    if job.sizes_self_text:  # the run keeps the text that it has, however long it becomes
        rows = then.settings["data"]["self_rows"]
        config = config.model_copy(update={"data": config.data.model_copy(update={"self_rows": rows})})
        data = replace(data, self_rows=rows or SELF_ROWS)
    if job.defaults_length:  # releases may differ in it, and in the rate
        train = config.train.model_copy(update={"steps": then.settings["train"]["steps"]})
        config = config.model_copy(update={"train": train})
    if job.defaults_rate:
        optimizer = config.optimizer.model_copy(update={"lr": then.settings["optimizer"]["lr"]})
        config = config.model_copy(update={"optimizer": optimizer})
        plan.optimizer.describe(optimizer, log)
    setup = replace(job.setup, relative_scales=not first_method)
    job = replace(job, config=config, setup=setup).with_data(data)
    assert job.data is not None
    changed = job.changes(then)
    # On another number of ranks a step keeps its rows, and each rank accumulates more or fewer of them.
    rows_per_step = plan.rows_per_step if changed.keys() & set(BATCH) else then.rows_per_step
    job = replace(job, training=replace(plan, config=config).with_length(rows_per_step, job.data, log))
    if first_method and not changed:
        then = _as_read_today(then, job)
    _check_same_run(then, job, changed, output)
    if first_method:
        _note_floats(job)
    return job


def _note_floats(job: ModelJob) -> None:
    setup, note = job.setup, job.planned_in.log.note
    rounds = setup.quant or (setup.lora and setup.lora.quantize_base)
    if setup.source.structure.sensitive and rounds:
        note("The release that began this run rounded small projections. From here on they stay in float.")
    if setup.source.structure.towers:
        note("The result has the towers in float, though the release that began this run may not have.")


def _as_read_today(then: Identity, job: ModelJob) -> Identity:
    """The first release misread some rows, so for its runs other tokens need not mean another file."""
    now, inputs = job.identity, dict(then.inputs)
    for part in "train", "eval":
        key, is_same_name = f"data.{part}", now.settings["data"][part] == then.settings["data"][part]
        if is_same_name and inputs[key] != now.inputs[key]:
            inputs[key] = now.inputs[key]
            job.planned_in.log.note(
                f"{key} gives other tokens than when the run began: it has changed, or the release that "
                "began the run misread it. The run goes on with it as it is read now."
            )
    return then.model_copy(update={"inputs": inputs})
