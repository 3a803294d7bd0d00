"""A benchmark's speeds and peak memory as two bar charts."""

from collections.abc import Mapping
from pathlib import Path

from alternate import Timing
from matplotlib import rc_context
from matplotlib.figure import Figure

OURS, THEIRS = "#2a6fb0", "#a3a9b0"


def plot(path: Path, title: str, timings: Mapping[str, Timing], tokens: int) -> None:
    """A round is `tokens` tokens."""
    figure = Figure(figsize=(9, 1.2 + 0.34 * len(timings)), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False)
    panels = {
        "Tokens a second": ([tokens / timing.seconds for timing in timings.values()], "{:,.0f}"),
        "Peak GB": ([(timing.peak_bytes or 0) / 1e9 for timing in timings.values()], "{:.2f}"),
    }
    colors = [OURS if name.startswith("hwqat") else THEIRS for name in timings]
    for axes, (label, (values, form)) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        axes.bar_label(axes.barh(list(timings), values, color=colors), fmt=form, padding=3)
        axes.set(title=label, xticks=[], ylim=(len(timings) - 0.4, -0.6))
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
