"""The geometry of the report's charts. The template draws them as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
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


Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class SizeChart:
    """A score against size."""

    title: str
    remark: str
    first: str
    last: str
    ticks: list[tuple[float, str]]
    curve: Points
    marks: dict[str, Points]


def size_chart(title: str, remark: str, curve: Points, marks: Mapping[str, Points], log: bool) -> SizeChart:
    """Lay out points of bytes and a score. On a `log` axis the scores must be above zero."""
    sizes, scores = zip(*curve, *(point for own in marks.values() for point in own), strict=True)
    left, right = 0.95 * min(sizes), 1.05 * max(sizes)
    scale: Callable[[float], float] = math.log10 if log else float
    if log:
        ticks = [10.0**n for n in range(math.floor(scale(min(scores))), math.floor(scale(max(scores))) + 2)]
    else:
        ticks = _ticks(0, max(scores))
    low, high = scale(ticks[0]), scale(ticks[-1])

    def place(size: float, score: float) -> tuple[float, float]:
        across, down = (size - left) / (right - left), (high - scale(score)) / (high - low)
        return round(WIDTH * across, 1), round(HEIGHT * down, 1)

    return SizeChart(
        title,
        remark,
        f"{left / 1e6:,.4g}",
        f"{right / 1e6:,.4g}",
        [(place(left, tick)[1], f"{tick:g}") for tick in ticks],
        [place(*point) for point in curve],
        {name: [place(*point) for point in own] for name, own in marks.items()},
    )
