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


def show(figure: str, by_side: dict[str, float]) -> None:
    """Print each side's figure, and its share of the other install's."""
    cells = (f"{name} {value:.4g} ({value / by_side['other']:.2f})" for name, value in by_side.items())
    print(f"{figure}: {', '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="The other install's hwqat command.")
    parser.add_argument("text", help="Data that both models are measured on, besides technical prose.")
    parser.add_argument("overrides", nargs="*", help="For both sides.")
    parser.add_argument("--recipe", default="qat")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--also", nargs="+", metavar="KEY=VALUE", help="Run this install with these too.")
    given = parser.parse_args()
    run = ["run", given.recipe, *given.overrides]
    sides = {"this": [*OURS, *run], "other": [str(given.other.resolve()), *run]}
    if given.also:
        sides["also"] = [*OURS, *run, *given.also]
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    with TemporaryDirectory() as folder:
        for number in range(given.rounds):
            for name, command in sides.items():
                found[name].append(measured(command, Path(folder, f"{name}{number}")))
        runs = [Path(folder, f"{name}0/outputs/{given.recipe}") for name in sides]
        for name, path in zip(sides, runs, strict=True):
            stages = json.loads((path / "report.json").read_bytes())["stage_seconds"]
            print(f"{name}:", ", ".join(f"{stage} {took:.0f} s" for stage, took in stages.items()))
        for place, figure in enumerate(("seconds", "peak GB")):
            show(figure, {name: statistics.median(one[place] for one in found[name]) for name in sides})
        (prose := Path(folder, "prose.txt")).write_text("\n".join(topics.values()), encoding="utf-8")
        models = [RunConfig().model, *(str(next(path.glob("model.gguf"), path)) for path in runs)]
        for text in Path(given.text), prose:
            scores = Path(folder, f"{text.name}.json")
            compare = ["compare", *models, "--data", str(text), "--tokens", "4096", "--json", str(scores)]
            subprocess.run([*OURS, *compare], check=True, stdout=sys.stderr)
            kls = (model["kl"]["value"] for model in json.loads(scores.read_bytes())["models"][1:])
            show(f"KL on {text.name}", dict(zip(sides, kls, strict=True)))


if __name__ == "__main__":
    main()
