"""`hwqat run qat` with no arguments, beside another install's: the whole time, and each model's KL."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from hwqat.config.schema import RunConfig

OURS = [sys.executable, "-m", "hwqat"]


def timed(command: list[str], overrides: list[str], folder: Path) -> float:
    folder.mkdir()
    started = time.perf_counter()
    subprocess.run([*command, "run", "qat", *overrides], cwd=folder, check=True, stdout=sys.stderr)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="The other install's hwqat command.")
    parser.add_argument("text", help="Data that both models are measured on.")
    parser.add_argument("overrides", nargs="*", help="For both sides, such as dtype=fp32 if held to AVX2.")
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    sides = {"this": OURS, "other": [str(given.other.resolve())]}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    with TemporaryDirectory() as folder:
        for number in range(given.rounds):
            for name, command in sides.items():
                seconds[name].append(timed(command, given.overrides, Path(folder, f"{name}{number}")))
        runs, scores = [Path(folder, f"{name}0/outputs/qat") for name in sides], Path(folder, "scores.json")
        compare = ["compare", RunConfig().model, *map(str, runs), "--data", given.text, "--json", str(scores)]
        subprocess.run([*OURS, *compare], check=True)
        kls = [model["kl"]["value"] for model in json.loads(scores.read_bytes())["models"][1:]]
        stages = json.loads((runs[0] / "report.json").read_bytes())["stage_seconds"]
    ours, theirs = map(statistics.median, seconds.values())
    print(", ".join(f"{stage} {took:.0f} s" for stage, took in stages.items()))
    print(f"time {ours:.0f} s against {theirs:.0f} s: {ours / theirs:.2f}")
    print(f"KL {kls[0]:.4f} against {kls[1]:.4f}: {kls[0] / kls[1]:.2f}")


if __name__ == "__main__":
    main()
