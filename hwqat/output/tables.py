"""A report's measurements as tables of text, which the summary, the page and the card all show."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hwqat.output.report import Results, Score, TaskScores

Table = list[list[str]]
"""Its first row has the headings."""


@dataclass(frozen=True)
class Row:
    name: str
    bytes: int
    score: Score | None
    tasks: TaskScores | None = None


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.1f} MB"


def exact_match(score: Score) -> str:
    return "" if score.exact_match is None else f"{score.exact_match:.0%} ± {score.exact_match_error:.0%}"


COLUMNS: dict[str, Callable[[Score], str]] = {
    "exact match": exact_match,
    "perplexity": lambda score: f"{score.perplexity:{'.2f' if score.perplexity < 1e6 else '.2e'}}",
    "KL": lambda score: "" if score.kl is None else f"{score.kl:.4f}",
    "top-1": lambda score: "" if score.top1 is None else f"{score.top1:.1%}",
}
FROM_SOURCE = "KL", "top-1"


def quality_table(report: Results) -> Table:
    """Return the source's scores and those of each model that the run made, or of each size's result."""
    if report.sizes:
        return results_table(report.sizes)
    scores = report.quality.rows() if report.quality else []
    rows = [Row(name, report.bytes_of(score), score) for name, score in scores]
    return _table(rows, report.learns) if rows else []


def results_table(results: Mapping[str, Results], with_tasks: bool = False) -> Table:
    """Return the scores of the source and of each result."""
    first, rows = next(iter(results.values())), list[Row]()
    if first.quality and (source := first.quality.float):
        rows.append(Row("float", source.bytes, source, first.float_tasks if with_tasks else None))
    for name, one in results.items():
        rows.append(
            Row(
                name,
                one.bytes,
                one.quality.result if one.quality else None,
                one.tasks if with_tasks else None,
            )
        )
    return _table(rows, first.learns)


def task_table(report: Results) -> Table:
    """Return lm-eval's metrics, with a column for each model."""
    results = report.sizes or {"result": report}
    columns = {"float": next(iter(results.values())).float_tasks} | {
        name: one.tasks for name, one in results.items()
    }
    return metrics_table({name: tasks for name, tasks in columns.items() if tasks})


def metrics_table(models: Mapping[str, TaskScores]) -> Table:
    cells = {name: _metrics(tasks) for name, tasks in models.items()}
    metrics = dict.fromkeys(metric for own in cells.values() for metric in own)
    rows = [[metric, *(own.get(metric, "") for own in cells.values())] for metric in metrics]
    return [["", *cells], *rows] if rows else []


def aligned(table: Table) -> list[str]:
    """Return the table as lines for a terminal."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in table]


def error_key(metric: str) -> str:
    """Return the key of a metric's standard error. lm-eval puts the name of any filter after a comma."""
    name, comma, variant = metric.partition(",")
    return f"{name}_stderr{comma}{variant}"


def _metrics(tasks: TaskScores) -> dict[str, str]:
    return {
        f"{task} {key}": f"{value:.4f}" + (f" ± {own[error_key(key)]:.4f}" if error_key(key) in own else "")
        for task, own in tasks.items()
        for key, value in own.items()
        if "_stderr" not in key
    }


def _table(rows: list[Row], learns: bool) -> Table:
    """Return the columns that have a value. A model that `learns` is not meant to stay near its source."""
    names = [name for name in COLUMNS if not (learns and name in FROM_SOURCE)]
    cells = [
        {"size": megabytes(row.bytes)}
        | {name: COLUMNS[name](row.score) for name in names if row.score}
        | _metrics(row.tasks or {})
        for row in rows
    ]
    headings = list(dict.fromkeys(name for own in cells for name in own if own[name]))
    body = (
        [row.name, *(own.get(name, "") for name in headings)] for row, own in zip(rows, cells, strict=True)
    )
    return [["", *headings], *body]
