"""The output folder of a run that makes a model, and what becomes of an earlier run in it.

An earlier run gives way in two steps. Its checkpoints and logs go once the new run has a checkpoint, and its
result once the new result is verified. Until the first, a failure leaves the folder as it was, but for the
new run's finished stages.
"""

import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hwqat.config.schema import RunConfig
from hwqat.config.writing import to_yaml
from hwqat.distributed import collectives
from hwqat.errors import UserError
from hwqat.output.atomic import complete, make_empty, partial, write_whole
from hwqat.output.card import THIS_FOLDER, model_card, runtime_of
from hwqat.output.folder import Output
from hwqat.output.ledger import LEDGER, Ledger, free_name
from hwqat.output.migration import OLD_STAGES
from hwqat.output.names import CARD, LOCK, LOGS, PUBLISH, RESULTS
from hwqat.output.protection import CHECKPOINT, protect_inputs, protect_users_files
from hwqat.output.report import Description, Origin, Report
from hwqat.output.report_files import read_report, write_report
from hwqat.output.upload_folder import write_upload_folder
from hwqat.terminal import say

STAGES = ".stages"
DISPLACED = ".displaced"  # an earlier run's logs, until the new run has a checkpoint
OF_RESULT = ".result"  # and from then on, for as long as its result is there


@dataclass(frozen=True)
class Claim:
    """What a job will do in the folder."""

    files: Sequence[str] = ("adapter",)
    """Patterns for what it writes besides the model, the config and the report."""
    steps: int = 0
    resumed_step: int = 0
    bases: Sequence[str] = ()
    """The models that its adapters name, which must not be replaced."""
    identity: Callable[[], dict[str, Any]] = dict


class ModelOutput(Output):
    """It holds the folder's lock until it is closed. The system frees that however the run ends."""

    def __init__(
        self,
        config: RunConfig,
        recipe: str,
        overwrite: bool = False,
        resume: bool = False,
        parent: "ModelOutput | None" = None,
    ) -> None:
        """`parent` is the folder of a run with several sizes, if this one holds one of them."""
        super().__init__(config, recipe, overwrite, resume)
        self.parent = parent
        self.new_stages: set[str] = set()
        """The folders of the stages that this start has made."""
        self.lasting_stages: dict[str, str] = {}
        """The folders of the stages that the run keeps beside its checkpoints, by name."""
        self._claim = Claim()
        self._is_locked = self._has_saved = False

    def __truediv__(self, name: str) -> Path:
        """Return where a job writes. The `RESULTS` are made aside, and get their names at its end."""
        return (self._new_result if name in RESULTS else self.root) / name

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.root)

    def checkpoint(self, step: int) -> Path:
        return self / "checkpoints" / f"step_{step}"

    def checkpoint_steps(self) -> list[int]:
        """Return the steps of hwqat's own checkpoints, oldest first."""
        names = (CHECKPOINT.fullmatch(file.split("/")[1]) for file in self.ledger.files("checkpoints"))
        return sorted({int(found[1]) for found in names if found})

    def finished_run(self) -> tuple[dict[str, Any], Report] | None:
        """Return the identity and the report of the result's run, unless that has been trained further."""
        ledger, report = self.ledger, read_report(self.root / "report.json")
        if not (ledger.state.finished and report and _has_whole_model(ledger)):
            return None
        return ledger.state.finished, self._with_final_paths(report)

    def check(self) -> None:
        super().check()
        collectives.on_lead(lambda: self._lock() if (self / LOCK).exists() else None)
        self.claim(
            Claim(("model", "report.json", "report.html", "config.yaml", STAGES, DISPLACED, OF_RESULT))
        )
        self._claim = Claim()

    def claim(self, claim: Claim) -> None:
        """Refuse a job that would replace an input, a file of the user's, or a run that it may not."""
        self._claim = claim
        collectives.on_lead(self._check_claim)

    def begin(self, config: RunConfig) -> None:
        collectives.on_lead(lambda: self._begin(config))
        if not all(collectives.gather((self / "config.yaml").exists())):
            raise UserError(f"Not every rank sees output_dir={self.folder}. Put it on a shared file system.")

    @contextmanager
    def storing_stage(self, name: str, outdated: Callable[[], list[str]]) -> Iterator[Path]:
        """Yield a folder to fill, which becomes that stage, in the place of the `outdated` ones."""
        with self._filling(self / name) as folder:
            yield folder
        started = None if self.has_own_checkpoint else self._claim.identity()
        collectives.on_lead(lambda: self.ledger.change({folder: name}, removing=outdated(), started=started))
        self.new_stages.add(name)

    @contextmanager
    def checkpointing(self, step: int, keep: int) -> Iterator[Path]:
        """Yield a folder to fill, which becomes the newest of at most `keep` checkpoints."""
        with self._filling(self.checkpoint(step)) as folder:
            yield folder

        def publish() -> None:
            ledger, steps = self.ledger, self.checkpoint_steps()
            of_result = LOGS if ledger.state.finished is not None else ()
            logs = {f"{DISPLACED}/{name}": f"{OF_RESULT}/{name}" for name in of_result}
            old = steps if ledger.state.displaced else [*steps, step][:-keep]
            removing = [
                DISPLACED,
                *self._stages_but(self.lasting_stages.values()),
                *(f"checkpoints/step_{n}" for n in old),
            ]
            new = {folder: f"checkpoints/step_{step}"}
            ledger.change(new, logs, removing, displaced=False, finished=None, started=None)

        collectives.on_lead(publish)
        self._has_saved = True

    @property
    def has_own_checkpoint(self) -> bool:
        return self._has_saved or self._claim.resumed_step > 0

    def finish(self, report: Report) -> Report:
        if report.model and Path(report.model).parent == self._new_result:
            report = self._with_final_paths(report)
        if (self._new_result / "model").is_dir():
            origin = Origin(name="model")  # for a recipe that saves a model of its own
            description = report.description or Description(origin=origin, label="")
            published = None if self.parent else str(self.root / PUBLISH)
            report = report.model_copy(update={"description": description, "published": published})
        identity = self._claim.identity()

        def publish() -> None:
            ledger, new, metrics = self.ledger, self._new_result, self / "metrics.jsonl"
            ledger.close_logs()
            write_report(report, new / "report.json", metrics if ledger.files(metrics.name) else None)
            if (new / "model").is_dir():
                _describe(new, report)
            complete(new)
            stages = self._stages_but(self.lasting_stages.values() if self.has_own_checkpoint else ())
            old = [
                *RESULTS,
                *stages,
                DISPLACED,
                OF_RESULT,
                *(["checkpoints"] if ledger.state.displaced else []),
            ]
            made = {new / name: name for name in RESULTS if (new / name).exists()}
            ledger.change(made, removing=old, displaced=False, finished=identity, started=None)

        collectives.wait()
        collectives.on_lead(publish)
        return report

    def resume_hint(self) -> str:
        if self.has_own_checkpoint and (steps := self.checkpoint_steps()):
            return f"{self.checkpoint(steps[-1])} is intact, and --resume continues from it."
        if self.ledger.state.started:
            return f"The finished stages are kept in {self / STAGES}, and --resume goes on from them."
        return ""

    @property
    def _new_result(self) -> Path:
        return partial(self.root / "new")

    def _stages_but(self, kept: Collection[str]) -> list[str]:
        files = self.ledger.files(STAGES, *OLD_STAGES)
        return [file for file in files if not file.startswith(tuple(f"{one}/" for one in kept))]

    def _with_final_paths(self, report: Report) -> Report:
        model, target = self.root / Path(report.model or "model").name, report.target
        target = target and target.model_copy(update={"path": str(self.root / Path(target.path).name)})
        published = report.published and str(self.root / PUBLISH)
        return report.model_copy(update={"model": str(model), "target": target, "published": published})

    @contextmanager
    def _filling(self, final: Path) -> Iterator[Path]:
        """Yield the hidden folder in which `final` is made. `_tidy` removes one that is never published."""
        folder = partial(final)
        collectives.on_lead(lambda: make_empty(folder))
        yield folder
        collectives.wait()
        collectives.on_lead(lambda: complete(folder))

    def _lock(self) -> None:
        self._make_folder()
        if (lock := self / LOCK).is_file() and lock.stat().st_size:  # locking would empty it
            raise UserError(f"{lock} is not hwqat's. Choose another output_dir.")
        try:
            self.enter_context(FileLock(lock, timeout=0))
        except Timeout:
            raise UserError(f"Another run is using {self.folder}. Choose another output_dir.") from None
        self._is_locked = True
        self._tidy()
        self.callback(self._tidy_if_possible)

    def _tidy_if_possible(self) -> None:
        with suppress(OSError):  # it must not hide why the run ended, and the next run tries again
            self._tidy()

    def _tidy(self) -> None:
        """Bring the folder to rest after a run, however that ended."""
        (ledger := self.ledger).complete_change()
        names = *RESULTS, *OLD_STAGES, "new", "rounded", "spill", "config.yaml", LEDGER
        unpublished = [*(self / STAGES).glob(".*.partial"), *(self / "checkpoints").glob(".*step_*.partial")]
        for folder in *unpublished, *(partial(self.root / name) for name in names):
            shutil.rmtree(folder, ignore_errors=True)
        ledger.close_logs()
        if ledger.state.displaced:
            back = {f"{DISPLACED}/{name}": name for name in LOGS}
            ledger.change(moving=back, removing=back.values(), displaced=False)

    def _check_claim(self) -> None:
        ledger, steps, claim = self.ledger, self.checkpoint_steps(), self._claim
        protect_inputs(ledger, self.config, claim.bases)
        found = [name for name in ("report.json", "model", "adapter") if ledger.files(name)]
        may_change = self.overwrite or (self.resume and (steps or self.finished_run()))
        if not may_change and steps and (ledger.state.finished is None or not found):
            raise UserError(
                f"{self.folder} holds an unfinished run, saved at step {steps[-1]}. "
                "Pass --resume to continue it, or --overwrite to start again."
            )
        if not may_change and found:
            unsaved = ", and no checkpoint to resume from" if self.resume else ""
            raise UserError(
                f"{self.folder} already holds a finished run ({', '.join(found)}){unsaved}. "
                "Choose another output_dir, or pass --overwrite."
            )
        protect_users_files(ledger, claim.files, claim.steps)

    def _begin(self, config: RunConfig) -> None:
        if not self._is_locked:
            self._lock()
        self._check_claim()
        ledger, steps, resumed_step = self.ledger, self.checkpoint_steps(), self._claim.resumed_step
        if resumed_step:
            for folder in (self.checkpoint(step) for step in steps if step > resumed_step):
                aside = folder.rename(free_name(folder, "damaged"))  # or it would count among those kept
                say(f"The damaged checkpoint is now {aside}, and may be deleted.")
        elif steps or ledger.files(*RESULTS):
            ledger.change(moving={name: f"{DISPLACED}/{name}" for name in LOGS}, displaced=True)
        else:
            ledger.change(removing=LOGS)
        make_empty(self._new_result)
        write_whole(new := self._new_result / "config.yaml", to_yaml(config))
        ledger.change({new: new.name})
        self._new_result.mkdir(exist_ok=True)


def _describe(folder: Path, report: Report) -> None:
    """Write the card of the folder's model, and any folder to upload."""
    own = report.model_copy(update={"target": None})
    write_whole(folder / "model" / CARD, model_card(report, {THIS_FOLDER: own}, runtime_of(folder / "model")))
    if report.published:
        write_upload_folder(folder / PUBLISH, report, {folder: report})


def _has_whole_model(ledger: Ledger) -> bool:
    """Return whether no file of `model/` is missing or cut short. The card may be gone, and texts edited."""
    for file, mark in ledger.state.files.items():
        if (path := ledger.folder / file).parent.name == "model" and path.name != CARD:
            size = mark.get("bytes") if mark and path.suffix == ".safetensors" else None
            if not path.exists() or size not in (None, path.stat().st_size):
                return False
    return bool(ledger.files("model"))
