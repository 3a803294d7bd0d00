"""Filling the templates, and the run's report as one self-contained page."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from hwqat.output import advice, charts, tables
from hwqat.output.metrics import read_series
from hwqat.output.report import Report, Results, Score

LEAST_KL = 1e-12  # that a logarithmic axis shows
PLOTTED = {  # each metric's title, and what to multiply it by
    "loss": ("Training loss", 1),
    "val_loss": ("Held-out loss", 1),
    "reward_margin": ("Reward margin", 1),
    "tokens_per_second": ("Training speed, tokens per second", 1),
    "peak_memory_bytes": ("Peak memory, GB", 1e-9),
}


def render(template: str, **values: Any) -> str:
    """Return the filled template. Whatever goes into an .html one is escaped."""
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("hwqat.output"),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"megabytes": tables.megabytes, "code": _code, "code_block": _code_block}
    return environment


def report_page(report: Report, metrics: Path | None) -> str:
    series = read_series(metrics, PLOTTED) if metrics else {}
    plots = [
        charts.chart(title, "step", series[key] * (1, factor))
        for key, (title, factor) in PLOTTED.items()
        if key in series
    ]
    errors = {layer.name: 100 * layer.error for layer in report.layers or [] if layer.error is not None}
    if errors:
        labels = [f"{name}: {error:.1f}%" for name, error in errors.items()]
        plots.append(
            charts.chart(
                "Rounding error of each layer, %",
                "layer",
                np.array(list(enumerate(errors.values(), 1))),
                labels,
            )
        )
    return render(
        "report.html",
        report=report,
        advice=advice,
        tables=tables,
        charts=plots,
        by_size=list(_by_size(list(report.sizes.values()) if report.sizes else [report])),
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )


def _by_size(results: Sequence[Results]) -> Iterator[charts.SizeChart]:
    """Yield the charts of the results' scores against their sizes, beside those of plain rounding."""

    def marks(value: Callable[[Score], float | None], least: float) -> dict[str, charts.Points]:
        scored = [
            (one.bytes, one.quality.ptq, one.quality.result)
            for one in results
            if one.quality and one.quality.ptq
        ]
        rounded, own = ([(size, value(pair[side]) or 0) for size, *pair in scored] for side in (0, 1))
        found = {"round-to-nearest": rounded, "this run" if results[1:] else "this model": own}
        return {name: [point for point in points if point[1] >= least] for name, points in found.items()}

    shares = marks(lambda score: 100 * (score.exact_match or 0), 0)
    if results[1:] and any(share for points in shares.values() for _, share in points):
        yield charts.size_chart("Exact match against size, %", "Dots are measured.", [], shares, log=False)
    if not results[0].learns and all((kls := marks(lambda score: score.kl, LEAST_KL)).values()):
        curve = [(one.bytes, one.kl) for one in results[0].estimates or () if one.kl > 0]
        remark = (
            "Dots are measured. The dashed line is an estimate, for calibrated weights alone."
            if curve
            else "With quant.size, other sizes are estimated too."
        )
        yield charts.size_chart("KL against size", remark, curve, kls, log=True)


def _code(text: str) -> str:
    """Return Markdown that shows `text` as it is, within a line."""
    fence, text = _fence(text, 1), " ".join(text.split())
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _code_block(text: str) -> str:
    return f"{(fence := _fence(text, 3))}\n{text.removesuffix(chr(10))}\n{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(1 + len(run) for run in re.findall(r"`+", text))])
