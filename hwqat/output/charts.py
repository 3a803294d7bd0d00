"""The geometry of the report's charts. The template draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

WIDTH, HEIGHT = 320, 150
MOST_POINTS = 300


@dataclass(frozen=True)
class Chart:
    title: str
    across: str
    """What the horizontal axis counts."""
    first: int
    last: int
    points: list[tuple[float, float]]
    ticks: list[tuple[float, str]]
    """The height and label of each grid line."""
    labels: Sequence[str] = ()
    """One for each point, which makes the points bars."""


def chart(title: str, across: str, series: NDArray[np.float64], labels: Sequence[str] = ()) -> Chart:
    """Lay out a (points, 2) series. A long line is drawn through the means of its stretches."""
    first, last = int(series[0, 0]), int(series[-1, 0])
    stretch = 1 if labels else math.ceil(len(series) / MOST_POINTS)
    parts = [series[start : start + stretch] for start in range(0, len(series), stretch)]
    means = [part.mean(0).tolist() for part in parts]
    ticks = _ticks(min(0, *(y for _, y in means)), max(0, *(y for _, y in means)))

    def height(value: float) -> float:
        return round(HEIGHT * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 1)

    points = [(round(WIDTH * (x - first + 0.5) / (last - first + 1), 1), height(y)) for x, y in means]
    return Chart(
        title, across, first, last, points, [(height(tick), f"{tick:,.6g}") for tick in ticks], labels
    )


def _ticks(low: float, high: float) -> list[float]:
    """Return up to six round numbers that span the range."""
    span = high - low or 1
    unit = 10 ** math.floor(math.log10(span / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 4.5)
    return [step * n for n in range(math.floor(low / step), math.ceil((low + span) / step) + 1)]


@dataclass(frozen=True)
class SizeChart:
    """KL, on a logarithmic axis, against size."""

    first: str
    last: str
    ticks: list[tuple[float, str]]
    curve: list[tuple[float, float]]
    marks: list[tuple[float, float, str]]


def size_chart(curve: Sequence[tuple[int, float]], marks: Mapping[str, tuple[int, float]]) -> SizeChart:
    """Lay out KL against size. Each point is bytes and a KL above zero."""
    sizes, kls = zip(*curve, *marks.values(), strict=True)
    left, right = 0.95 * min(sizes), 1.05 * max(sizes)
    low, high = math.floor(math.log10(min(kls))), math.floor(math.log10(max(kls))) + 1

    def place(size: float, kl: float) -> tuple[float, float]:
        across, down = (size - left) / (right - left), (high - math.log10(kl)) / (high - low)
        return round(WIDTH * across, 1), round(HEIGHT * down, 1)

    return SizeChart(
        f"{left / 1e6:,.4g}",
        f"{right / 1e6:,.4g}",
        [(place(left, 10.0**power)[1], f"{10.0**power:g}") for power in range(low, high + 1)],
        [place(*point) for point in curve],
        [(*place(*point), name) for name, point in marks.items()],
    )
