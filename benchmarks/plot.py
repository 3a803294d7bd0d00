"""The benchmarks' charts."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path

from alternate import Timing
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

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
    _save(figure, path)


def plot_kl(
    path: Path, title: str, across: str, makers: Mapping[str, Sequence[tuple[float, float, str]]]
) -> None:
    """Each maker has its files, each with its place `across` the picture, its KL and a label."""
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for (maker, files), marker in zip(makers.items(), cycle("soD^v")):
        places, kls, _ = zip(*sorted(files), strict=True)
        axes.plot(
            places, kls, marker=marker, label=maker, color=OURS if maker.startswith("hwqat") else THEIRS
        )
        for place, kl, label in files:
            axes.annotate(label, (place, kl), xytext=(5, 5), textcoords="offset points", fontsize=8)
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set(xlabel=across, ylabel="KL from the float model (lower is better)", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.margins(0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
