"""Reading `metrics.jsonl`, in which a damaged line must not cost the run."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hwqat.errors import first_few
from hwqat.terminal import say


def read_row(line: bytes) -> dict[str, float]:
    """Return a line's finite numbers, or none at all if it is damaged."""
    with suppress(ValueError, AttributeError):
        row = {
            key: x for key, x in json.loads(line).items() if isinstance(x, int | float) and math.isfinite(x)
        }
        return row if "step" in row else {}
    return {}


def read_series(path: Path, keys: Collection[str]) -> dict[str, NDArray[np.float64]]:
    """Return the steps and the values, as (rows, 2), of each key that some row has."""
    found: dict[str, array[float]] = defaultdict(lambda: array("d"))
    damaged = []
    with path.open("rb") as file:
        for number, row in enumerate(map(read_row, file), 1):
            damaged += [] if row else [str(number)]
            for key in row.keys() & keys:
                found[key].extend((row["step"], row[key]))
    if damaged:
        say(f"Note: the report's plots leave out the damaged lines of {path} ({first_few(damaged)}).")
    return {key: np.frombuffer(pairs).reshape(-1, 2) for key, pairs in found.items()}
