"""A whole `hwqat run` beside another install's: the time, the peak memory, and each model's KL."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

from hwqat.config.schema import RunConfig

OURS = [sys.executable, "-m", "hwqat"]


def measured(command: list[str], folder: Path) -> tuple[float, float]:
    """Return the command's seconds, and its peak of resident memory in GB as Linux counts it."""
    folder.mkdir()
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=sys.stderr).pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="The other install's hwqat command.")
    parser.add_argument("text", help="Data that both models are measured on, besides technical prose.")
    parser.add_argument("overrides", nargs="*", help="For both sides.")
    parser.add_argument("--recipe", default="qat")
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    sides = {"this": OURS, "other": [str(given.other.resolve())]}
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    with TemporaryDirectory() as folder:
        for number in range(given.rounds):
            for name, command in sides.items():
                run = [*command, "run", given.recipe, *given.overrides]
                found[name].append(measured(run, Path(folder, f"{name}{number}")))
        runs = [Path(folder, f"{name}0/outputs/{given.recipe}") for name in sides]
        for name, path in zip(sides, runs, strict=True):
            stages = json.loads((path / "report.json").read_bytes())["stage_seconds"]
            print(f"{name}:", ", ".join(f"{stage} {took:.0f} s" for stage, took in stages.items()))
        for place, figure in enumerate(("seconds", "peak GB")):
            ours, theirs = (statistics.median(one[place] for one in rounds) for rounds in found.values())
            print(f"{figure} {ours:.3g} against {theirs:.3g}: {ours / theirs:.2f}", flush=True)
        (prose := Path(folder, "prose.txt")).write_text("\n".join(topics.values()), encoding="utf-8")
        for text in Path(given.text), prose:
            models, scores = map(str, (RunConfig().model, *runs)), Path(folder, f"{text.name}.json")
            compare = ["compare", *models, "--data", str(text), "--tokens", "4096", "--json", str(scores)]
            subprocess.run([*OURS, *compare], check=True, stdout=sys.stderr)
            ours, theirs = (model["kl"]["value"] for model in json.loads(scores.read_bytes())["models"][1:])
            print(f"KL on {text.name} {ours:.4f} against {theirs:.4f}: {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
