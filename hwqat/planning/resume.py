"""`--resume`: finding the run that a folder holds, and refusing to continue it as another."""

from dataclasses import dataclass
from typing import Any

from hwqat.distributed import collectives
from hwqat.errors import UserError
from hwqat.output.manifest import MANIFEST
from hwqat.output.model_folder import ModelOutput
from hwqat.output.report import Report
from hwqat.pipeline.run import RunPlan
from hwqat.planning.context import RunContext
from hwqat.train.checkpoints import Checkpoint, newest_checkpoint
from hwqat.train.identity import Identity, only_rounds
from hwqat.train.migration import excuse_changes, migrate_identity


class AlreadyFinished(Exception):
    def __init__(self, report: Report) -> None:
        self.report = report


@dataclass(frozen=True)
class EarlierRun:
    identity: Identity
    checkpoint: Checkpoint | None = None
    report: Report | None = None
    """If it finished, and has not been trained further since."""

    def value(self, key: str) -> Any:
        """Return what the run had for SECTION.KEY."""
        section, _, name = key.partition(".")
        value = self.identity.settings[section][name]
        return tuple(value) if key == "optimizer.betas" else value  # JSON made it a list


def earlier_run(run: RunContext, trains: bool) -> EarlierRun | None:
    """Return the run that `--resume` continues, if that was passed and the folder holds one."""
    if not (isinstance(output := run.output, ModelOutput) and output.resume):
        return None
    checkpoint, finished = newest_checkpoint(output, run.log.note), collectives.on_lead(output.finished_run)
    started = collectives.on_lead(lambda: output.ledger.state.started)
    # Stages are newer than a result, since their run was told to overwrite that. A checkpoint is worth more.
    if started and not (trains and (checkpoint or finished)):
        found = EarlierRun(migrate_identity(started))
    elif checkpoint:
        found = EarlierRun(checkpoint.run, checkpoint, finished and finished[1])
    elif finished:
        found = EarlierRun(migrate_identity(finished[0]), None, finished[1])
    else:
        run.log.decide("resume", "nothing is saved yet, so the run starts from the beginning")
        return None
    if found.identity.recipe != run.recipe:
        raise UserError(
            f"{output.folder} holds a run of {found.identity.recipe}, which {run.recipe} cannot resume."
        )
    return found


def check_continues(earlier: EarlierRun, plan: RunPlan, output: ModelOutput) -> None:
    """Refuse a plan that would make it another run. Raise `AlreadyFinished` if nothing is left to do."""
    then, now, checkpoint, log = earlier.identity, plan.identity, earlier.checkpoint, plan.log
    changed = then.changed_settings(plan.settled_config)
    if checkpoint and all(map(only_rounds, changed, changed.values())):
        then = excuse_changes(then, checkpoint.method, now, plan.setup.source.structure, log)
    if conflicts := then.conflicts(now, changed):
        raise UserError(
            "--resume cannot continue with changes that would alter the result:\n"
            + "".join(f"  {line}\n" for line in conflicts)
            + f"--config {output / 'config.yaml'} gives the run's own settings, and --overwrite starts again."
        )
    finished = earlier.report and (earlier.report.speed.steps if earlier.report.speed else 0)
    # A last checkpoint that is damaged or deleted is made again, unlike one that was never written.
    last = f"checkpoints/step_{finished}/{MANIFEST}"
    was_written = collectives.on_lead(lambda: last in output.ledger.state.files)
    is_lost = was_written and checkpoint and checkpoint.progress.step != finished
    if earlier.report and now.steps == finished and not is_lost:
        log.decide("resume", "the run is finished, so there is nothing to do")
        raise AlreadyFinished(earlier.report)
    if earlier.report and not checkpoint:
        raise UserError(
            f"{output.folder} holds a finished run of {then.steps:,} steps, and no checkpoint to resume "
            "from. Choose another output_dir, or pass --overwrite."
        )
    log.decide(
        "resume",
        f"after step {checkpoint.progress.step:,}" if checkpoint else "from the stages that are finished",
    )
    for line in then.consequences(now, changed) if checkpoint else ():
        log.note(line)
