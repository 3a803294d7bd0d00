"""Where a run's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Each moment counts for one stage: the innermost, or else the one that it starts in."""

    def __init__(self, stage: str = "other") -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._stage, self._since = stage, time.perf_counter()

    def switch(self, stage: str) -> None:
        now = time.perf_counter()
        self._seconds[self._stage] += now - self._since
        self._stage, self._since = stage, now

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        outer = self._stage
        self.switch(stage)
        try:
            yield
        finally:
            self.switch(outer)

    def seconds(self) -> dict[str, float]:
        self.switch(self._stage)
        return {stage: round(seconds, 3) for stage, seconds in self._seconds.items()}
