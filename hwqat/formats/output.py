"""The output folder: who may write to it, and how results appear in it whole."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hwqat.config.schema import RunConfig
from hwqat.config.writing import to_yaml
from hwqat.errors import UserError
from hwqat.formats.report import Report

RESULTS = ("report.json", "model", "adapter")
OURS = (*RESULTS, "config.yaml", "metrics.jsonl", "profile", "tensorboard")


class Output:
    def __init__(self, config: RunConfig, recipe: str, makes_model: bool, overwrite: bool) -> None:
        """Checks the folder, and writes nothing yet."""
        self.folder = Path(config.output_dir).expanduser() if config.output_dir else None
        self._recipe = recipe
        self._makes_model = makes_model
        self._overwrite = overwrite
        if self.folder is None:
            return
        nearest = next(path for path in (self.folder, *self.folder.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise UserError(f"output_dir={self.folder} cannot be a folder, because {nearest} is a file.")
        if makes_model:
            self._protect_inputs(config)
            self._protect_results()

    def __truediv__(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / name

    @contextmanager
    def claim(self, config: RunConfig) -> Iterator[None]:
        """Take the folder for one run. Results that it replaces wait in `replaced/` until it has finished."""
        with ExitStack() as held:
            if self.folder is not None:
                try:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    if self._makes_model:
                        held.enter_context(FileLock(self / ".lock", timeout=0))
                except Timeout:
                    raise UserError(
                        f"Another run is using {self.folder}. Choose another output_dir."
                    ) from None
                except OSError as error:
                    raise UserError(f"Cannot write to output_dir={self.folder}: {error.strerror}.") from error
            if self._makes_model:
                self._protect_results()
                self._set_aside()
                (self / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
            yield

    @contextmanager
    def scratch(self, name: str) -> Iterator[Path]:
        """An empty folder that is gone afterwards, unless it has been renamed."""
        path = self / f".{name}.partial"
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def finish(self, report: Report) -> None:
        if self.folder is None:
            return
        path = self / "report.json" if self._makes_model else self._free_report_path()
        partial = path.with_name(f".{path.name}.partial")
        partial.write_text(report.model_dump_json(indent=2, exclude_none=True) + "\n", encoding="utf-8")
        partial.replace(path)
        if self._makes_model:
            shutil.rmtree(self / "replaced", ignore_errors=True)

    def _free_report_path(self) -> Path:
        """`report.json`, unless that belongs to another run: then a numbered name of this recipe's."""
        path = self / "report.json"
        try:
            mine = self._overwrite and json.loads(path.read_bytes())["recipe"] == self._recipe
        except (OSError, ValueError, KeyError, TypeError):
            mine = False
        taken = not mine and any((self / name).exists() for name in (*OURS, ".lock"))
        number = 0
        while taken:
            number += 1
            path = self / f"report-{self._recipe}-{number}.json"
            taken = path.exists()
        return path

    def _protect_inputs(self, config: RunConfig) -> None:
        assert self.folder is not None
        folder = self.folder.resolve()
        for key in ("model", "teacher"):
            name = getattr(config, key, None)
            if not name or not (path := Path(name).expanduser().resolve()).exists():
                continue
            if path == folder or any(path.is_relative_to(folder / own) for own in (*OURS, "replaced")):
                raise UserError(f"output_dir={self.folder} would overwrite the input {key}, {name}.")

    def _protect_results(self) -> None:
        found = [name for name in RESULTS if (self / name).exists()]
        if found and not self._overwrite:
            raise UserError(
                f"{self.folder} already holds a finished run ({', '.join(found)}). "
                "Choose another output_dir, or pass --overwrite."
            )

    def _set_aside(self) -> None:
        finished = any((self / name).exists() for name in RESULTS)
        if finished:
            shutil.rmtree(self / "replaced", ignore_errors=True)
            (self / "replaced").mkdir()
        for path in (self / name for name in OURS):
            if finished and path.exists():
                path.rename(self / "replaced" / path.name)
