"""The output folder: who may write to it, and what becomes of the results that it holds."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hwqat.config.schema import RunConfig
from hwqat.config.writing import to_yaml
from hwqat.distributed import collectives, world
from hwqat.errors import UserError
from hwqat.output.atomic import remove, write_whole
from hwqat.output.pages import model_card, report_page
from hwqat.output.report import Report

RESULTS = ("report.json", "model", "adapter")
OURS = (*RESULTS, "report.html", "config.yaml", "metrics.jsonl", "profile", "tensorboard", ".baseline")


class Output:
    """Every rank calls every method, and the lead acts."""

    def __init__(
        self, config: RunConfig, recipe: str, makes_model: bool, overwrite: bool, resume: bool = False
    ) -> None:
        """Checks the folder, and writes nothing yet."""
        self.folder = Path(config.output_dir).expanduser() if config.output_dir else None
        self.recipe = recipe
        self._base = config.model
        self._makes_model = makes_model
        self._overwrite = overwrite
        self._resume = resume
        if overwrite and resume:
            raise UserError("--resume continues a run and --overwrite replaces it. Pass one of them.")
        if self.folder is None:
            return
        nearest = next(path for path in (self.folder, *self.folder.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise UserError(f"output_dir={self.folder} cannot be a folder, because {nearest} is a file.")
        if makes_model:
            self._protect_inputs(config)
            collectives.on_lead(self._look_in)

    def __truediv__(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / name

    def checkpoint(self, step: int) -> Path:
        return self / "checkpoints" / f"step_{step}"

    def checkpoint_steps(self) -> list[int]:
        """Oldest first."""
        names = (
            re.fullmatch(r"step_([1-9]\d*)", path.name) for path in (self / "checkpoints").glob("step_*")
        )
        return sorted(int(name[1]) for name in names if name)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Take the folder for one run. The system frees the lock however the run ends."""
        with ExitStack() as held:
            if self.folder is not None:
                collectives.on_lead(lambda: self._lock(held))
            yield

    def begin(self, config: RunConfig) -> None:
        """Results that the run replaces wait in `replaced/` until it has finished."""
        if not self._makes_model:
            return
        collectives.on_lead(self._protect_results)
        collectives.on_lead(self._set_aside)
        write_whole(self / "config.yaml", to_yaml(config))
        if not all(collectives.gather((self / "config.yaml").exists())):
            raise UserError(f"Not every rank sees output_dir={self.folder}. Put it on a shared file system.")

    def finish(self, report: Report) -> None:
        if self.folder is None:
            return
        path = self / "report.json" if self._makes_model else self._free_report_path()
        metrics = self / "metrics.jsonl" if self._makes_model and world.is_lead() else None
        write_whole(path.with_suffix(".html"), report_page(report, metrics))
        if report.model:
            write_whole(Path(report.model, "README.md"), model_card(report, self._base))
        write_whole(path, report.model_dump_json(indent=2, exclude_none=True) + "\n")
        if self._makes_model:
            collectives.on_lead(lambda: remove(self / "replaced"))

    def way_on(self) -> str:
        """After a failure, for one rank to say: what is left of the run."""
        if steps := self.checkpoint_steps() if self._makes_model else []:
            return f"{self.checkpoint(steps[-1])} is intact, and --resume continues from it."
        return ""

    def explain_full_disk(self, error: BaseException) -> str:
        places = " or ".join(filter(None, (str(self.folder or ""), tempfile.gettempdir())))
        return f"The disk is full: {error}\nFree some space for {places}. {self.way_on()}".strip()

    def explain_failed_write(self, final: Path, error: BaseException) -> str:
        free = shutil.disk_usage(final.parent.parent).free
        return (
            f"Cannot write {final}, as happens when the disk or a quota is full: {error}\n"
            f"The disk has {free / 1e9:.1f} GB left. Free some space: it must hold one checkpoint more than "
            f"train.keep_last. {self.way_on()}"
        ).strip()

    def _lock(self, held: ExitStack) -> None:
        try:
            (self / ".").mkdir(parents=True, exist_ok=True)
            if self._makes_model:
                held.enter_context(FileLock(self / ".lock", timeout=0))
        except Timeout:
            raise UserError(f"Another run is using {self.folder}. Choose another output_dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to output_dir={self.folder}: {error.strerror}.") from error

    def _look_in(self) -> None:
        """The refusals that would otherwise come only after planning."""
        if (self / ".lock").exists():
            with ExitStack() as held:
                self._lock(held)
        self._protect_results()

    def _free_report_path(self) -> Path:
        """`report.json`, unless that belongs to another run: then a numbered name of this recipe's."""
        path = self / "report.json"
        try:
            mine = self._overwrite and json.loads(path.read_bytes())["recipe"] == self.recipe
        except (OSError, ValueError, KeyError, TypeError):
            mine = False
        taken = not mine and any((self / name).exists() for name in (*OURS, ".lock"))
        number = 0
        while taken:
            number += 1
            path = self / f"report-{self.recipe}-{number}.json"
            taken = path.exists() or path.with_suffix(".html").exists()
        return path

    def _protect_inputs(self, config: RunConfig) -> None:
        assert self.folder is not None
        folder = self.folder.resolve()
        for key in ("model", "teacher"):
            name = getattr(config, key, None)
            if not name or not (path := Path(name).expanduser().resolve()).exists():
                continue
            ours = *OURS, "replaced", *(f"checkpoints/step_{step}" for step in self.checkpoint_steps())
            if path == folder or any(path.is_relative_to(folder / own) for own in ours):
                raise UserError(f"output_dir={self.folder} would overwrite the input {key}, {name}.")

    def _protect_results(self) -> None:
        found, steps = [name for name in RESULTS if (self / name).exists()], self.checkpoint_steps()
        if self._overwrite or (self._resume and steps):
            return
        if found:
            unsaved = ", and no checkpoint to resume from" if self._resume else ""
            raise UserError(
                f"{self.folder} already holds a finished run ({', '.join(found)}){unsaved}. "
                "Choose another output_dir, or pass --overwrite."
            )
        if steps:
            raise UserError(
                f"{self.folder} holds an unfinished run, saved at step {steps[-1]}. "
                "Pass --resume to continue it, or --overwrite to start again."
            )
        config = self / "config.yaml"
        if config.is_file() and not config.read_bytes().startswith(b"format_version:"):
            raise UserError(
                f"The run would replace {config}, which no run wrote. Rename it, or change output_dir."
            )

    def _set_aside(self) -> None:
        for left_over in (*(self / ".").glob(".*.partial"), *(self / "checkpoints").glob(".*.partial")):
            shutil.rmtree(left_over, ignore_errors=True)
        # Checkpoints go first: were this cut short, --resume must not take them for the new run's.
        saved = [f"checkpoints/step_{step}" for step in self.checkpoint_steps()]
        paths = [self / name for name in (RESULTS if self._resume else (*saved, *OURS))]
        if any((self / name).exists() for name in RESULTS):
            remove(self / "replaced")
            (self / "replaced").mkdir()
            for path in filter(Path.exists, paths):
                path.rename(self / "replaced" / path.name)
        elif self._overwrite:  # an unfinished run; whatever it replaced stays in `replaced/`
            for path in paths:
                remove(path)
