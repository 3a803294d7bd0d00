"""`checkpoints/step_N/`: when one is written, which are kept, and which one a run resumes from."""

import time
from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from hwqat.config.schema import Train
from hwqat.distributed import collectives
from hwqat.errors import RunError, UserError
from hwqat.output.folder import Output
from hwqat.output.manifest import Damaged, read_manifest, write_manifest
from hwqat.output.report import BitAllocation, Record
from hwqat.train.identity import Identity

SECONDS_BETWEEN_SAVES = 15 * 60
METHOD = 2


class Progress(Record):
    step: int = 0
    """Steps done. With the seed and the rows a step, this is the place in the data too."""
    tokens: int = 0
    seconds: float = 0.0


class Checkpoint(Record):
    progress: Progress
    run: Identity
    method: int = 1
    """A run goes on as it began. Under method 2, `scales` holds each learnt scale's change from its spacing
    and not the scale itself, and an imitating run withholds spare rows and ships its best model."""
    allotment: BitAllocation | None = None
    """Another machine might spend the budget a little differently."""
    folder: Path = Field(Path(), exclude=True)
    """Where it was found."""


def newest_checkpoint(output: Output, note: Callable[[str], None]) -> Checkpoint | None:
    """The newest that is whole. Raises if there are some, and all are damaged."""
    faults = []
    for step in reversed(collectives.on_lead(output.checkpoint_steps)):
        try:
            checkpoint = Checkpoint(**read_manifest(output.checkpoint(step)), folder=output.checkpoint(step))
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
        self, output: Output, config: Train, run: Identity, method: int, allotment: BitAllocation | None
    ) -> None:
        self._allotment = allotment
        self._method = method
        self._output = output
        self._config = config
        self._run = run
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        """The ranks' clocks differ, so they have to agree on the answer."""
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
                raise RunError(self._output.explain_failed_write(final, error)) from error
            record = Checkpoint(
                progress=progress, run=self._run, method=self._method, allotment=self._allotment
            )
            write_manifest(folder, record.model_dump(mode="json"))
        self._saved_at = time.monotonic()
        return final
