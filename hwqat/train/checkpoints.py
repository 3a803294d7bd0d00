"""`checkpoints/step_N/`: when one is written, which are kept, and which one a run resumes from."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from hwqat.config.schema import Train
from hwqat.distributed import collectives
from hwqat.errors import RunError, UserError
from hwqat.output.manifest import Damaged, read_manifest, write_manifest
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
            record = migrate_record(read_manifest(folder := output.checkpoint(step)), output.root)
            checkpoint = Checkpoint(**record, folder=folder)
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


class Checkpoints:
    def __init__(
        self, output: ModelOutput, config: Train, run: Identity, allocation: BitAllocation | None
    ) -> None:
        self._allocation = allocation
        self._output = output
        self._config = config
        self._run = run
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        """Return whether to save after that step. The ranks' clocks differ, so they must agree on this."""
        every = self._config.save_every
        if every is None:
            return step == self._run.steps or time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES
        return every > 0 and (step == self._run.steps or step % every == 0)

    def save(self, progress: Progress, write: Callable[[Path], None]) -> Path:
        final = self._output.checkpoint(progress.step)
        with self._output.checkpointing(progress.step, self._config.keep_last) as folder:
            try:
                write(folder)
            except (OSError, RuntimeError) as error:  # torch.save turns a failed write into the second
                free = shutil.disk_usage(folder).free
                raise RunError(
                    f"Cannot write {final}, as happens when the disk or a quota is full: {error}\n"
                    f"The disk has {free / 1e9:.1f} GB left. Free some space: it must hold one checkpoint "
                    f"more than train.keep_last. {self._output.resume_hint()}".strip()
                ) from error
            stages = {name: at for name, at in self._output.lasting_stages.items() if name in PINNED}
            record = Checkpoint(progress=progress, run=self._run, allocation=self._allocation, stages=stages)
            write_manifest(folder, record.model_dump(mode="json"))
        self._saved_at = time.monotonic()
        return final
