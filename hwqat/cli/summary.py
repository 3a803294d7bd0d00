"""The short account of a report that a run ends with."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from hwqat.output import advice
from hwqat.output.ledger import Ledger
from hwqat.output.model_folder import STAGES
from hwqat.output.report import Quality, Results, Speed
from hwqat.output.tables import aligned, megabytes, quality_table, task_table
from hwqat.terminal import say


def print_summary(report: Results) -> None:
    for line in filter(None, _of_sizes(report, report.sizes) if report.sizes else _of_one(report)):
        print(line)
    if report.speed:
        say(_speed(report.speed))


def _of_one(report: Results) -> Iterator[str | None]:
    yield from aligned(quality_table(report))
    if quality := report.quality:
        yield from (_recovered(quality), advice.measured_on(quality))
    yield from aligned(task_table(report))
    yield from (advice.task_score(report), advice.what_training_added(report), advice.how_answers_end(report))
    yield from (f"Warning: {warning}" for warning in report.warnings or ())
    yield from (advice.doubt(report), advice.larger_size(report))
    if target := report.target:
        yield " ".join([f"For {target.name}: {target.path} ({megabytes(target.bytes)}).", *target.notes])
    if report.model:
        yield f"The model is in {report.model}, and report.html beside it"
        yield report.published and f"{report.published} is ready for hf upload."
        yield _leftovers([Path(report.model).parent], "train further")


def _of_sizes(report: Results, sizes: Mapping[str, Results]) -> Iterator[str | None]:
    quality, root = next(iter(sizes.values())).quality, Path(report.published or "").parent
    yield from aligned(quality_table(report))
    yield advice.measured_on(quality) if quality else None
    yield from aligned(task_table(report))
    yield from (f"Warning: {warning}" for warning in report.warnings or ())
    yield advice.which_size(sizes)
    yield f"Each size has its folder in {root}, and report.html there shows them all."
    yield f"{report.published} is ready for hf upload."
    yield _leftovers([root, *(root / name for name in sizes)], "add a size or train further")


def _leftovers(folders: list[Path], use: str) -> str | None:
    files = [(folder, file) for folder in folders for file in Ledger(folder).files("checkpoints", STAGES)]
    sizes = {(found := (folder / file).stat()).st_ino: found.st_size for folder, file in files}  # links once
    kept = {folder / (STAGES if file.startswith(STAGES) else Path(file).parent) for folder, file in files}
    names = ", ".join(map(str, sorted(kept, reverse=True)))
    return (
        f"Unless you will {use}, {megabytes(sum(sizes.values()))} may be deleted: {names}" if files else None
    )


def _recovered(quality: Quality) -> str | None:
    if quality.recovered == "undefined":
        return "Recovered: undefined, because rounding lost nothing."
    return (
        None
        if quality.recovered is None
        else f"Recovered {quality.recovered:.0%} of the KL that rounding cost."
    )


def _speed(speed: Speed) -> str:
    parts = [f"{speed.tokens:,} tokens at {speed.tokens_per_second:,.1f} tokens/s"]
    if speed.bytes_per_second:
        parts.append(f"bandwidth {speed.bytes_per_second / 1e9:.1f} GB/s")
    if speed.peak_memory_bytes:
        parts.append(f"peak memory {speed.peak_memory_bytes / 1e9:.2f} GB")
    return ", ".join(parts)
