"""The steps that every export takes: refuse early, write aside, read back, run, then put in place."""

import glob
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from hwqat.errors import RunError, UserError
from hwqat.machine_errors import explaining
from hwqat.models.weights import Weights
from hwqat.output.atomic import files_in
from hwqat.output.model_files import MODEL_FILES
from hwqat.output.protection import check_free_disk
from hwqat.signals import stopping_at_once
from hwqat.sources.source import ModelSource
from hwqat.targets.converting import converted
from hwqat.targets.destination import protect_foreign_folder, protect_sources, writing_to
from hwqat.targets.judging import judge
from hwqat.targets.registry import find_target
from hwqat.targets.saving import read_weights
from hwqat.targets.target import Target
from hwqat.terminal import ignoring_broken_stderr, say


@dataclass(frozen=True)
class Exported:
    path: Path
    bytes: int
    checked_by: str | None
    notes: list[str]


def export(source: ModelSource, format_name: str, output: Path, overwrite: bool, flag: str) -> Exported:
    """Write the model in a format, checked, to `output`. `flag` is how the user says `overwrite`."""
    kind = find_target(format_name)
    with stopping_at_once(), ignoring_broken_stderr(), explaining(output):
        target, output = checked_target(kind, source), output.expanduser()
        protect_sources(output, source.folders)
        if not kind.is_file:
            protect_foreign_folder(output)
        with ExitStack() as stack:
            files = None if kind.is_file else (*MODEL_FILES, *map(glob.escape, source.carried_files))
            companions = target.companions(output)
            path = stack.enter_context(writing_to(output, files, overwrite, flag))
            asides = [stack.enter_context(writing_to(one, None, overwrite, flag)) for one in companions]
            say(f"Exporting {source}")
            for line in source.notes() + source.result_notes():
                say(f"Note: {line}")
            done = write_checked(target, source, path)
            for made, aside in zip(target.companions(path), asides, strict=True):
                made.replace(aside)
        return replace(done, path=output, notes=done.notes + target.write_beside(output))


def checked_target(kind: type[Target], source: ModelSource) -> Target:
    if source.assignment and source.adapter:
        raise UserError(
            f"{source.adapter} is an adapter for the quantized {source.name}, and merging it would move the "
            "weights off their grid. Export the model/ folder of the run that made it."
        )
    target = kind(source, source.tokenizer)
    target.check(source.assignment)
    return target


def write_checked(target: Target, source: ModelSource, path: Path) -> Exported:
    """Write the model, read it back, and run it."""
    check_free_disk(path.parent, target.size(source.assignment))
    weights = read_weights(source)
    if not source.assignment:
        weights = Weights.of(source.float_model(weights, source.dtype), source)
    held = converted(weights, target)
    for key, weight in weights.items():
        if isinstance(weight, Tensor) and weight.isnan().any():
            raise UserError(f"{source} has NaN in {key}. Its training diverged, or its file is damaged.")
    target.write(held, path)
    say("Reading it back, and running it")
    if differences := target.differences(held, path):
        raise RunError(f"The export does not read back as it was written: {differences[0]} differs.")
    verdict = judge(target, source, weights, held, path)
    size = sum(file.stat().st_size for file in (*files_in(path), *target.companions(path)))
    return Exported(path, size, verdict.checked_by, [*verdict.lines, *target.notes])
