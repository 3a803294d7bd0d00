"""The short account of a report that a run ends with."""

from pathlib import Path

from hwqat.output.advice import how_answers_end, what_training_added
from hwqat.output.ledger import Ledger
from hwqat.output.model_folder import STAGES
from hwqat.output.report import Quality, Report, Speed
from hwqat.terminal import say


def print_summary(report: Report) -> None:
    if report.quality:
        print("\n".join(_quality(report, report.quality)))
    for line in filter(None, (what_training_added(report), how_answers_end(report))):
        print(line)
    for task, metrics in (report.tasks or {}).items():
        print(f"{task}: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
    if report.speed:
        say(_speed(report.speed))
    for warning in report.warnings or ():
        print(f"Warning: {warning}")
    if target := report.target:
        print(f"For {target.name}: {target.path} ({target.bytes / 1e6:,.1f} MB).", *target.notes)
    if report.model:
        print(f"The model is in {report.model}, and report.html beside it")
        _print_leftovers(Path(report.model).parent)


def _print_leftovers(folder: Path) -> None:
    if files := Ledger(folder).files("checkpoints", STAGES):
        size = sum((folder / file).stat().st_size for file in files)
        kept = {STAGES if file.startswith(STAGES) else "/".join(file.split("/")[:2]) for file in files}
        names = ", ".join(str(folder / name) for name in sorted(kept, reverse=True))
        print(f"Unless you will train further, {size / 1e6:,.1f} MB may be deleted: {names}")


def _quality(report: Report, quality: Quality) -> list[str]:
    distances = "" if quality.result.kl is None else f"{'KL':>9}{'top-1':>8}"
    lines = [f"{'':<18}{'size':>12}{'perplexity':>12}{distances}"]
    for name, score in quality.rows():
        kl = "" if score.kl is None else f"{score.kl:>9.4f}"
        kl += "" if score.top1 is None else f"{score.top1:>8.1%}"
        form = ".2f" if score.perplexity < 1e6 else ".2e"
        lines.append(f"{name:<18}{report.bytes_of(score) / 1e6:>9.1f} MB{score.perplexity:>12{form}}{kl}")
    if quality.recovered == "undefined":
        lines.append("Recovered: undefined, because rounding lost nothing.")
    elif quality.recovered is not None:
        lines.append(f"Recovered {quality.recovered:.0%} of the KL that rounding cost.")
    return [*lines, f"Measured on {quality.tokens:,} tokens of {quality.data}."]


def _speed(speed: Speed) -> str:
    parts = [f"{speed.tokens:,} tokens at {speed.tokens_per_second:,.1f} tokens/s"]
    if speed.bytes_per_second:
        parts.append(f"bandwidth {speed.bytes_per_second / 1e9:.1f} GB/s")
    if speed.peak_memory_bytes:
        parts.append(f"peak memory {speed.peak_memory_bytes / 1e9:.2f} GB")
    return ", ".join(parts)
