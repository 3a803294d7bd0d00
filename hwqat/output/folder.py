"""A run's output folder, as every recipe has it."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from hwqat.config.schema import RunConfig
from hwqat.distributed import collectives
from hwqat.errors import UserError, is_full_disk
from hwqat.output.names import LOCK, LOGS, RESULTS
from hwqat.output.report import Report
from hwqat.output.report_files import free_report_path, write_report


class Output(ExitStack):
    """Where a job writes: `output / NAME`. Every rank calls every method, and the lead acts.

    This class only adds a report to the folder, and so may share it with a run that makes a model.
    """

    def __init__(self, config: RunConfig, recipe: str, overwrite: bool = False, resume: bool = False) -> None:
        super().__init__()
        self.folder = Path(config.output_dir).expanduser() if config.output_dir else None
        self.config, self.recipe, self.overwrite, self.resume = config, recipe, overwrite, resume

    def __truediv__(self, name: str) -> Path:
        return self.root / name

    @property
    def root(self) -> Path:
        assert self.folder is not None
        return self.folder

    def check(self) -> None:
        """Refuse a folder that the run cannot use. Nothing is written yet."""
        if self.overwrite and self.resume:
            raise UserError("--resume continues a run and --overwrite replaces it. Pass one of them.")
        if self.folder:
            nearest = next(path for path in (self.folder, *self.folder.absolute().parents) if path.exists())
            if not nearest.is_dir():
                raise UserError(f"output_dir={self.folder} cannot be a folder, because {nearest} is a file.")

    def begin(self, config: RunConfig) -> None:
        """Make the folder ready for a job with that config."""
        if self.folder:
            collectives.on_lead(self._make_folder)

    def finish(self, report: Report) -> Report:
        """Publish the report and whatever the job made, and return the report as it was written."""
        if self.folder:
            path = free_report_path(self.root, self.recipe, self.overwrite, (*RESULTS, *LOGS, LOCK))
            collectives.on_lead(lambda: write_report(report, path))
        return report

    def resume_hint(self) -> str:
        """Return a sentence on what is left of a run that has failed."""
        return ""

    def _make_folder(self) -> None:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root).close()
        except OSError as error:
            if is_full_disk(error):
                raise
            raise UserError(f"Cannot write to output_dir={self.folder}: {error.strerror}.") from error
