"""Start-up, step time and memory as the data grows tenfold. Times are CPU time, so other work does not show.

python benchmarks/data_scaling.py [ROWS]
"""

import multiprocessing
import sys
import time
from itertools import cycle, islice, pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import hwqat
from hwqat.backend.facade import Backend
from hwqat.testing import make_assets
from hwqat.train.trainer import Trainer


def measure(config: dict[str, Any]) -> tuple[float, float, float]:
    """Seconds from after the imports to the first step, seconds a step, and peak bytes up to the last."""
    begun, starts, step = time.process_time(), [], Trainer.step

    def timed(trainer: Trainer, number: int) -> Any:
        starts.append(time.process_time())
        return step(trainer, number)

    # Without its reset, the peak covers the start-up too.
    with patch.object(Trainer, "step", timed), patch.object(Backend, "reset_peak_memory"):
        speed = hwqat.run("full", "cpu", config).speed
    assert speed is not None
    return starts[0] - begun, median(b - a for a, b in pairwise(starts)), speed.peak_memory_bytes or 0


def main(rows: int = 5000) -> None:
    with TemporaryDirectory() as scratch:
        assets = make_assets(Path(scratch))
        lines = Path(assets.chat).read_text().splitlines(keepends=True)
        print(f"{'rows':>8}{'start-up':>12}{'step':>12}{'peak memory':>14}")
        for count in rows, 10 * rows:
            data = Path(scratch, f"{count}.jsonl")
            with data.open("w") as file:
                file.writelines(islice(cycle(lines), count))
            config = assets.training(str(data)) | {"train.steps": 200, "output_dir": data.with_suffix("")}
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                start, step, peak = pool.apply(measure, [config])
            print(f"{count:>8,}{start:>10.1f} s{step * 1e3:>9.1f} ms{peak / 1e6:>11.0f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
