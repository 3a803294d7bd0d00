"""The output folder of a run with several sizes. Each size is a run of its own, in a folder within it."""

from pathlib import Path

from hwqat.config.schema import RunConfig
from hwqat.distributed import collectives
from hwqat.errors import UserError
from hwqat.output.atomic import complete, link, staging, sync
from hwqat.output.ledger import LEDGER, SPARE, Ledger
from hwqat.output.model_folder import DISPLACED, OF_RESULT, STAGES, ModelOutput
from hwqat.output.names import LOGS, PUBLISH, RESULTS
from hwqat.output.protection import protect_inputs, protect_users_files
from hwqat.output.report import Report
from hwqat.output.report_files import write_report
from hwqat.output.upload_folder import write_upload_folder
from hwqat.terminal import say

OF_ONE_SIZE = *(name for name in RESULTS if name != PUBLISH), *LOGS, "checkpoints", STAGES, OF_RESULT


class SizesOutput(ModelOutput):
    """It holds the stages that the sizes share, their common report, and `publish/`."""

    _moving_to: Path | None = None

    def sizes(self) -> list[str]:
        """Return the names of the folders in it that hold a result or a checkpoint."""
        ledgers = (Ledger(file.parent) for file in sorted(self.root.glob(f"[0-9]*/{LEDGER}")))
        return [ledger.folder.name for ledger in ledgers if ledger.files("model", "checkpoints")]

    def holds_one_size(self) -> bool:
        """Return whether the folder itself has a run with one size, which no later run has begun to replace.

        A run with several sizes has no identity of its own, so the ledger has an empty one for its stages.
        """
        return bool(self.ledger.files("model", "checkpoints")) and self.ledger.state.started != {}

    def plan_move(self, name: str) -> None:
        """Have the folder's own finished run move into the folder of that size, as this run begins."""
        final = self.root / name
        if final.exists() and Ledger(final).state.finished != self.ledger.state.finished:
            raise UserError(f"The run in {self.folder} would move to {final}, which exists. Move that away.")
        self._moving_to = final

    def finish(self, report: Report) -> Report:
        report = report.model_copy(update={"published": str(self.root / PUBLISH)})

        def publish() -> None:
            new, sizes = self._new_result, report.sizes or {}
            write_report(report, new / "report.json")
            write_upload_folder(new / PUBLISH, report, {self.root / name: one for name, one in sizes.items()})
            complete(new)
            stages = self._stages_but(self.new_stages) if self.overwrite else []
            made = {new / name: name for name in RESULTS if (new / name).exists()}
            old = [*RESULTS, *stages, DISPLACED, OF_RESULT, "checkpoints"]
            self.ledger.change(made, removing=old, displaced=False, finished=None, started=None)

        collectives.wait()
        collectives.on_lead(publish)
        return report

    def resume_hint(self) -> str:
        is_begun = self.ledger.files(STAGES) or self.sizes()
        return "The finished sizes and stages are kept, and --resume goes on from them." if is_begun else ""

    def _check_claim(self) -> None:
        protect_inputs(self.ledger, self.config)
        holds_run = self.ledger.files("model", "checkpoints") or self.sizes()
        if holds_run and not (self.resume or self.overwrite):
            raise UserError(
                f"{self.folder} already holds a run. Pass --resume to make only the sizes that it lacks, or "
                "--overwrite to start again."
            )
        protect_users_files(self.ledger, sorted({*self._claim.files, PUBLISH} - {"model"}))

    def _begin(self, config: RunConfig) -> None:
        if not self._is_locked:
            self._lock()
        if self._moving_to:
            self._move(self._moving_to)
        super()._begin(config)

    def _move(self, final: Path) -> None:
        """Link the run's files into `final` before removing them, so that a kill loses none."""
        ledger = self.ledger
        if not final.exists():
            with staging(final) as folder:
                for file in ledger.files(*OF_ONE_SIZE):
                    link(self.root / file, folder / file)
                for file in LEDGER, SPARE:
                    link(self.root / LEDGER, folder / file)
                complete(folder)
                sync(folder.replace(final).parent)
        ledger.change(removing=[name for name in OF_ONE_SIZE if name != STAGES], finished=None)
        say(f"The run that was in {self.folder} is now in {final}. Any files of your own have not moved.")
