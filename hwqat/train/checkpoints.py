"""`checkpoints/step_N/`: when one is written, which are kept, and which one a run resumes from."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from hwqat.config.schema import Train
from hwqat.distributed import collectives
from hwqat.errors import RunError, UserError
from hwqat.output.checked_json import Damaged
from hwqat.output.manifest import MANIFEST, read_manifest, write_manifest
from hwqat.output.model_folder import ModelOutput
from hwqat.output.report import BitAllocation, Record
from hwqat.train.identity import Identity
from hwqat.train.migration import migrate_record

SECONDS_BETWEEN_SAVES = 15 * 60
METHOD = 3
PINNED = "text", "calibrated"  # another machine or release would make these a little differently


class Progress(Record):
    step: int = 0
    """Steps done. With the seed and the rows a step, this is the place in the data too."""
    tokens: int = 0
    seconds: float = 0.0


class Checkpoint(Record):
    progress: Progress
    run: Identity
    method: int = METHOD
    """It rises when a release trains or stores otherwise. `hwqat.train.migration` reads the earlier ones."""
    allocation: BitAllocation | None = None
    """How any budget was spent, which another machine might do a little differently."""
    stages: dict[str, str] = {}
    """The folders of the stages that training began from, by name."""
    folder: Path = Field(Path(), exclude=True)
    """Where it was found."""


def newest_checkpoint(output: ModelOutput, note: Callable[[str], None]) -> Checkpoint | None:
    """Return the newest whole checkpoint. Raise if there are some, and all are damaged."""
    faults = []
    for step in reversed(collectives.on_lead(output.checkpoint_steps)):
        try:
            checkpoint = _read(output.checkpoint(step), output.root)
        except Damaged as fault:
            faults.append(str(fault))
            continue
        if checkpoint.progress.step != step:
            raise UserError(
                f"{checkpoint.folder} holds step {checkpoint.progress.step}. Rename it, or move it elsewhere."
            )
        if checkpoint.method > METHOD:
            raise UserError(f"A later release wrote {checkpoint.folder}. Upgrade hwqat.")
        for line in faults:
            note(f"{line}, so the checkpoint of step {step} is used.")
        return checkpoint
    if faults:
        raise UserError(f"No checkpoint is whole: {'; '.join(faults)}.\nPass --overwrite to start again.")
    return None


def _read(folder: Path, root: Path) -> Checkpoint:
    record = read_manifest(folder)
    try:
        return Checkpoint(**migrate_record(record, root), folder=folder)
    except (KeyError, ValueError) as error:  # an earlier release's manifest has no checksum of its own
        raise Damaged(f"{folder / MANIFEST} lacks some of its entries") from error


class NotSaved(RunError):
    """A checkpoint could not be written, and nothing of it is left."""


class Checkpoints:
    def __init__(
        self, output: ModelOutput, config: Train, run: Identity, allocation: BitAllocation | None, step: int
    ) -> None:
        """Start after `step`, which is saved already."""
        self._allocation = allocation
        self._output = output
        self._config = config
        self._run = run
        self._saved_at, self._saved_step = time.monotonic(), step

    def is_due(self, step: int) -> bool:
        """Return whether to save between that step and the next. The ranks' clocks differ, so they must
        agree on this."""
        every = self._config.save_every
        is_time = time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES
        return step < self._run.steps and (is_time if every is None else every > 0 and step % every == 0)

    def save(self, progress: Progress, write: Callable[[Path], None], reserve: int = 0) -> Path:
        """Write the step's checkpoint, which must leave `reserve` bytes free, and return its folder."""
        final, output = self._output.checkpoint(progress.step), self._output
        if progress.step == self._saved_step:
            return final
        with output.checkpointing(progress.step, self._config.keep_last) as folder:
            try:
                write(folder)
                if collectives.on_lead(lambda: shutil.disk_usage(output.root).free) < reserve:
                    raise OSError("it would leave no room for the result")
            except (OSError, RuntimeError) as error:  # torch.save turns a failed write into the second
                shutil.rmtree(folder, ignore_errors=True)
                cause = f"Cannot write {final}, as happens when the disk or a quota is full: {error}"
                remedy = "Free some space: it must hold one checkpoint more than train.keep_last."
                raise NotSaved(f"{cause}\n{remedy} {output.resume_hint()}".strip()) from error
            stages = {name: at for name, at in output.lasting_stages.items() if name in PINNED}
            record = Checkpoint(progress=progress, run=self._run, allocation=self._allocation, stages=stages)
            write_manifest(folder, record.model_dump(mode="json"))
        self._saved_at, self._saved_step = time.monotonic(), progress.step
        return final

    def save_last(
        self, progress: Progress, write: Callable[[Path], None], reserve: int, note: Callable[[str], None]
    ) -> None:
        """Write the checkpoint from which a finished run can train further. The result does not need it."""
        if self._config.save_every != 0:
            try:
                self.save(progress, write, reserve)
            except NotSaved as error:
                note(f"{str(error).splitlines()[0].rstrip('.')}. The run goes on without it.")
