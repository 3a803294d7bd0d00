"""A run's report for people: one self-contained page, and the model's card."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from hwqat.output import advice, charts
from hwqat.output.metrics import read_series
from hwqat.output.report import Report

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
    environment.filters |= {"megabytes": lambda count: f"{count / 1e6:,.1f} MB", "code": _code}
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
    words = {"opening": advice.in_plain_words(report), "next_steps": advice.next_steps(report)}
    words["endings"] = advice.how_answers_end(report)
    drawn = {"charts": plots, "by_size": _by_size(report), "width": charts.WIDTH, "height": charts.HEIGHT}
    size = report.quality and advice.shipped_bytes(report, report.quality)
    return render("report.html", report=report, size=size, **words, **drawn)


def _by_size(report: Report) -> charts.SizeChart | None:
    quality = report.quality
    if not (quality and quality.ptq and quality.ptq.kl and quality.result.kl):
        return None
    size = advice.shipped_bytes(report, quality)
    marks = {"round-to-nearest": (size, quality.ptq.kl), "this model": (size, quality.result.kl)}
    return charts.size_chart([(one.bytes, one.kl) for one in report.estimates or () if one.kl > 0], marks)


def model_card(report: Report, base: str, folder: Path) -> str:
    on_hub, config = not Path(base).expanduser().exists(), folder / "config.json"
    record = json.loads(config.read_bytes()).get("hwqat", {}) if config.is_file() else {}
    base, form = base if on_hub else Path(base).name, record.get("target", "transformers")
    return render("model_card.md", report=report, base=base, on_hub=on_hub, form=form)


def _code(text: str) -> str:
    """Return Markdown that shows `text` as it is."""
    fence = "`" * (1 + max(map(len, re.findall(r"`+", text)), default=0))
    text = " ".join(text.split())
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
