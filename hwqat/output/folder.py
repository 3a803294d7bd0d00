"""The output folder: who may write to it, and what becomes of the run that it holds.

An earlier run gives way in two steps. Its checkpoints and logs go once the new run has a checkpoint, and its
result once the new result is verified. Until the first, a failure leaves the folder as it was, but for the
new run's finished stages.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hwqat.config.schema import RunConfig
from hwqat.config.text import leaves
from hwqat.config.writing import to_yaml
from hwqat.distributed import collectives
from hwqat.errors import UserError, is_full_disk
from hwqat.output.atomic import complete, files_in, make_empty, partial, write_whole
from hwqat.output.ledger import LEDGER, Ledger, free_name, keep_as_yours
from hwqat.output.manifest import MANIFEST
from hwqat.output.migration import CHECKPOINT, is_report_page, stored_object, stored_report
from hwqat.output.pages import model_card, report_page
from hwqat.output.report import Report
from hwqat.terminal import say

FOR_RUNTIMES = ("model.gguf", "mmproj.gguf", "Modelfile", "vllm", "mlx", "model.pte")
RESULTS = ("model", "adapter", *FOR_RUNTIMES, "report.html", "report.json")
CACHES = (".baseline", ".calibrated")
LOGS = ("config.yaml", "metrics.jsonl", "profile", "tensorboard")
DISPLACED = ".displaced"  # an earlier run's logs and caches, until the new run has a checkpoint
OF_RESULT = ".result"  # and from then on its logs, for as long as its result is there
STAGES = ".stages"  # what a run has finished, until it has a checkpoint or a result
RUN = "run"  # the stage that says whose they are
INPUTS = ("model", "base", "teacher", "data.train", "data.eval")


class Output:
    """Every rank calls every method, and the lead acts."""

    def __init__(
        self, config: RunConfig, recipe: str, makes_model: bool, overwrite: bool, resume: bool = False
    ) -> None:
        """Checks the folder, and writes nothing of its own yet."""
        self.folder = Path(config.output_dir).expanduser() if config.output_dir else None
        self.recipe = recipe
        self._base = config.model
        self._makes_model = makes_model
        self._overwrite = overwrite
        self._resume = resume
        self._has_saved = False
        if overwrite and resume:
            raise UserError("--resume continues a run and --overwrite replaces it. Pass one of them.")
        if self.folder is None:
            return
        nearest = next(path for path in (self.folder, *self.folder.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise UserError(f"output_dir={self.folder} cannot be a folder, because {nearest} is a file.")
        if makes_model:
            collectives.on_lead(lambda: self._look_in(config))

    def __truediv__(self, name: str) -> Path:
        """Where a job writes. The `RESULTS` are made aside, and get their names when it has ended."""
        return (self._new_result if self._makes_model and name in RESULTS else self._root) / name

    def checkpoint(self, step: int) -> Path:
        return self / "checkpoints" / f"step_{step}"

    def checkpoint_steps(self) -> list[int]:
        """Oldest first. Other tools' checkpoints do not count."""
        files = Ledger(self._root).files("checkpoints")
        return sorted(
            {int(found[1]) for file in files if (found := CHECKPOINT.fullmatch(file.split("/")[1]))}
        )

    def finished_run(self) -> tuple[dict[str, Any], Report] | None:
        """The identity and the report of the run that made the result, unless that has been trained on."""
        ledger, report = Ledger(self._root), stored_report(self._root)
        if not (ledger.state.finished and report and ledger.files("model") and _has_whole_model(ledger)):
            return None
        return ledger.state.finished, self._at_home(Report.model_validate(report))

    def stages_run(self) -> dict[str, Any] | None:
        """The identity of the run whose stages are here."""
        return collectives.on_lead(self._stages_run)

    def stage_bytes(self) -> int:
        return sum(path.stat().st_size for path in files_in(self / STAGES))

    @property
    def spill_folder(self) -> Path:
        return partial(self / "spill")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Take the folder for one run. The system frees the lock however the run ends."""
        with ExitStack() as held:
            if self.folder is not None:
                collectives.on_lead(lambda: self._lock(held))
            yield

    def reserve(self, patterns: Iterable[str], steps: int = 0) -> None:
        """Refuse if the user has files where the run will write, or a checkpoint of one of its `steps`."""
        if self._makes_model:
            collectives.on_lead(lambda: self._reserve(patterns, steps))

    def protect_base(self, name: str) -> None:
        """Refuse to replace a model that the config does not name, since an adapter does."""
        collectives.on_lead(lambda: self._protect_input("base", name))

    def begin(self, config: RunConfig, resumed_step: int = 0, keeps_stages: bool = False) -> None:
        if not self._makes_model:
            return
        collectives.on_lead(lambda: self._begin(config, resumed_step, keeps_stages))
        if not all(collectives.gather((self / "config.yaml").exists())):
            raise UserError(f"Not every rank sees output_dir={self.folder}. Put it on a shared file system.")

    def claim(self, pattern: str) -> None:
        """For the lead alone, before it writes a log whose files match."""
        Ledger(self._root).open_log(pattern)

    @contextmanager
    def caching(self, name: str) -> Iterator[Path]:
        """A folder to fill, which becomes one of the `CACHES` or of the `STAGES`."""
        with self._filling(self / name) as folder:
            yield folder
        collectives.on_lead(lambda: Ledger(self._root).change({folder: name}))

    @contextmanager
    def checkpointing(self, step: int, keep: int) -> Iterator[Path]:
        """A folder to fill, which becomes the newest of at most `keep` checkpoints."""
        with self._filling(self.checkpoint(step)) as folder:
            yield folder

        def publish() -> None:
            ledger, steps = Ledger(self._root), self.checkpoint_steps()
            of_result = LOGS if ledger.state.finished is not None else ()
            logs = {f"{DISPLACED}/{name}": f"{OF_RESULT}/{name}" for name in of_result}
            old = steps if ledger.state.displaced else [*steps, step][:-keep]
            removing = [DISPLACED, STAGES, *(f"checkpoints/step_{one}" for one in old)]
            ledger.change(
                {folder: f"checkpoints/step_{step}"}, logs, removing, displaced=False, finished=None
            )

        collectives.on_lead(publish)
        self._has_saved = True

    def finish(self, report: Report, identity: dict[str, Any] | None = None) -> Report:
        """Publish what the job made. Returns the report, with the model's lasting place."""
        if self.folder is None:
            return report
        if not self._makes_model:
            collectives.on_lead(lambda: _write_report(report, self._free_report_path(), None))
            return report
        if report.model and Path(report.model).parent == self._new_result:
            report = self._at_home(report)

        def publish() -> None:
            ledger, new = Ledger(self._root), self._new_result
            ledger.close_logs()
            metrics = self / "metrics.jsonl"
            _write_report(report, new / "report.json", metrics if ledger.files(metrics.name) else None)
            if (new / "model").is_dir():
                write_whole(new / "model/README.md", model_card(report, self._base, new / "model"))
            complete(new)
            old = [
                *RESULTS,
                STAGES,
                DISPLACED,
                OF_RESULT,
                "replaced",
                *["checkpoints"] * ledger.state.displaced,
            ]
            made = {new / name: name for name in RESULTS if (new / name).exists()}
            ledger.change(made, removing=old, displaced=False, finished=identity or {})

        collectives.wait()
        collectives.on_lead(publish)
        return report

    def keep_aside(self, name: str) -> Path:
        """For the lead alone: hand the user a result of a run that cannot finish, under a free name."""
        return (self / name).rename(free_name(self._root / name, "kept"))

    def resume_hint(self) -> str:
        """After a failure, for one rank to say: what is left of the run."""
        steps = self.checkpoint_steps() if self._makes_model else []
        if steps and (self._has_saved or self._resume):
            return f"{self.checkpoint(steps[-1])} is intact, and --resume continues from it."
        if self._makes_model and len(list((self / STAGES).glob("[!.]*"))) > 1:
            return f"The finished stages are kept in {self / STAGES}, and --resume goes on from them."
        return ""

    def explain_failed_write(self, final: Path, error: BaseException) -> str:
        free = shutil.disk_usage(self._root).free
        return (
            f"Cannot write {final}, as happens when the disk or a quota is full: {error}\n"
            f"The disk has {free / 1e9:.1f} GB left. Free some space: it must hold one checkpoint more than "
            f"train.keep_last. {self.resume_hint()}"
        ).strip()

    @property
    def _root(self) -> Path:
        assert self.folder is not None
        return self.folder

    @property
    def _new_result(self) -> Path:
        return partial(self._root / "new")

    def _at_home(self, report: Report) -> Report:
        """With its paths in this folder."""
        model, target = self._root / Path(report.model or "model").name, report.target
        target = target and target.model_copy(update={"path": str(self._root / Path(target.path).name)})
        return report.model_copy(update={"model": str(model), "target": target})

    @contextmanager
    def _filling(self, final: Path) -> Iterator[Path]:
        """`_tidy` removes it if it is never published."""
        folder = partial(final)
        collectives.on_lead(lambda: make_empty(folder))
        yield folder
        collectives.wait()
        collectives.on_lead(lambda: complete(folder))

    def _lock(self, held: ExitStack) -> None:
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._root).close()
            if not self._makes_model:
                return
            if (lock := self / ".lock").is_file() and lock.stat().st_size:  # locking would empty it
                raise UserError(f"{lock} is not hwqat's. Choose another output_dir.")
            held.enter_context(FileLock(lock, timeout=0))
        except Timeout:
            raise UserError(f"Another run is using {self.folder}. Choose another output_dir.") from None
        except OSError as error:
            if is_full_disk(error):
                raise
            raise UserError(f"Cannot write to output_dir={self.folder}: {error.strerror}.") from error
        self._tidy()
        held.callback(self._tidy_if_possible)

    def _tidy(self) -> None:
        """Bring the folder to rest after a run, however that ended."""
        ledger = Ledger(self._root)
        ledger.complete_change()
        names = *RESULTS, *CACHES, "new", "rounded", "spill", "config.yaml", LEDGER
        unpublished = [partial(self._root / name) for name in names]
        unpublished += (self / STAGES).glob(".*.partial")
        for folder in *unpublished, *(self / "checkpoints").glob(".*step_*.partial"):
            shutil.rmtree(folder, ignore_errors=True)
        ledger.close_logs()
        if len(ledger.files(STAGES)) == 1:  # only the identity, so nothing was finished
            ledger.change(removing=[STAGES])
        if ledger.state.displaced:
            back = {f"{DISPLACED}/{name}": name for name in (*LOGS, *CACHES)}
            ledger.change(moving=back, removing=back.values(), displaced=False)

    def _tidy_if_possible(self) -> None:
        with suppress(OSError):  # it must not hide why the run ended, and the next run tries again
            self._tidy()

    def _look_in(self, config: RunConfig) -> None:
        """The refusals that would otherwise come only after planning."""
        if (self / ".lock").exists():
            with ExitStack() as held:
                self._lock(held)
        self._protect_inputs(config)
        self._protect_run()
        self._reserve(
            ("model", "report.json", "report.html", "config.yaml", *CACHES, STAGES, DISPLACED, OF_RESULT), 0
        )

    def _reserve(self, patterns: Iterable[str], steps: int) -> None:
        ledger = Ledger(self._root)
        taken = [path for pattern in patterns for path in ledger.foreign(pattern)]
        for path in ledger.foreign("checkpoints/step_*"):
            taken += [path] if (found := CHECKPOINT.fullmatch(path.name)) and int(found[1]) <= steps else []
        taken += filter(Path.is_file, [self / "checkpoints"] if steps else [])
        if taken:
            raise UserError(
                f"The run would replace {taken[0]}, which hwqat did not write. "
                "Move it, or choose another output_dir."
            )

    def _free_report_path(self) -> Path:
        """`report.json`, unless that belongs to another run: then a numbered name of this recipe's."""
        path, page = self._root / "report.json", self._root / "report.html"
        mine = self._overwrite and stored_report(self._root).get("recipe") == self.recipe
        mine = mine and (is_report_page(page) or not os.path.lexists(page))
        taken = not mine and any(os.path.lexists(self / name) for name in (*RESULTS, *LOGS, *CACHES, ".lock"))
        number = 0
        while taken:
            number += 1
            path = self / f"report-{self.recipe}-{number}.json"
            taken = any(map(os.path.lexists, (path, path.with_suffix(".html"))))
        return path

    def _protect_inputs(self, config: RunConfig) -> None:
        settings = dict(leaves(config.model_dump(mode="json")))
        for key, given in ((key, settings.get(key)) for key in INPUTS):
            for name in given if isinstance(given, list) else filter(None, [given]):
                self._protect_input(key, name)

    def _protect_input(self, key: str, name: str) -> None:
        folder, path = self._root.resolve(), Path(os.path.realpath(os.path.expanduser(name)))
        ours = [(folder / file).resolve() for file in Ledger(self._root).state.files]
        is_model = not key.startswith("data.")
        if path in ours or (is_model and path in (folder, *(file.parent for file in ours))):
            raise UserError(f"output_dir={self.folder} would overwrite the input {key}, {name}.")

    def _stages_run(self) -> dict[str, Any] | None:
        record = stored_object(self / STAGES / RUN / MANIFEST).get("record")
        return record if isinstance(record, dict) and Ledger(self._root).files(STAGES) else None

    def _protect_run(self) -> None:
        ledger, steps = Ledger(self._root), self.checkpoint_steps()
        found = [name for name in ("report.json", "model", "adapter") if ledger.files(name)]
        if self._overwrite or (self._resume and (steps or self.finished_run())):
            return
        if steps and (ledger.state.finished is None or not found):
            raise UserError(
                f"{self.folder} holds an unfinished run, saved at step {steps[-1]}. "
                "Pass --resume to continue it, or --overwrite to start again."
            )
        if found:
            unsaved = ", and no checkpoint to resume from" if self._resume else ""
            raise UserError(
                f"{self.folder} already holds a finished run ({', '.join(found)}){unsaved}. "
                "Choose another output_dir, or pass --overwrite."
            )

    def _begin(self, config: RunConfig, resumed_step: int, keeps_stages: bool) -> None:
        self._protect_run()
        ledger, steps = Ledger(self._root), self.checkpoint_steps()
        if ledger.files(STAGES) and not keeps_stages:
            say(f"Note: the stages that an unfinished run left in {self / STAGES} are removed.")
            ledger.change(removing=[STAGES])
        if resumed_step:
            for folder in (self.checkpoint(step) for step in steps if step > resumed_step):
                aside = folder.rename(free_name(folder, "damaged"))  # or it would count among those kept
                say(f"The damaged checkpoint is now {aside}, and may be deleted.")
        elif steps or ledger.files(*RESULTS):
            ledger.change(moving={name: f"{DISPLACED}/{name}" for name in (*LOGS, *CACHES)}, displaced=True)
        else:
            ledger.change(removing=LOGS if self._resume else (*LOGS, *CACHES))
        make_empty(self._new_result)
        write_whole(new := self._new_result / "config.yaml", to_yaml(config))
        ledger.change({new: new.name})
        self._new_result.mkdir(exist_ok=True)


def _has_whole_model(ledger: Ledger) -> bool:
    """The card may be gone, and texts may be edited."""
    for file, mark in ledger.state.files.items():
        if (path := ledger.folder / file).parent.name == "model" and path.name != "README.md":
            size = mark.get("bytes") if mark and path.suffix == ".safetensors" else None
            if not path.exists() or size not in (None, path.stat().st_size):
                return False
    return True


def _write_report(report: Report, path: Path, metrics: Path | None) -> None:
    page = path.with_suffix(".html")
    if page.exists() and path.exists() and page.stat().st_mtime > path.stat().st_mtime:  # it was edited
        keep_as_yours(page)
    write_whole(page, report_page(report, metrics))
    write_whole(path, report.model_dump_json(indent=2, exclude_none=True) + "\n")
