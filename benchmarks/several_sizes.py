"""One run with several sizes beside a run for each: the time, and whether the files are equal."""

import argparse
import filecmp
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from whole_run import OURS, measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", help="Smallest first, such as 75MB,90MB,110MB.")
    parser.add_argument("overrides", nargs="*", help="For all the runs.")
    parser.add_argument("--recipe", default="quantize")
    given = parser.parse_args()
    sizes, seconds = given.sizes.split(","), {}
    command = [*OURS, "run", given.recipe, "target=llama.cpp", *given.overrides, "output_dir=out"]
    with TemporaryDirectory() as folder:
        together = f"[{given.sizes}]"
        for size in (*sizes[: len(sizes) // 2], together, *sizes[len(sizes) // 2 :]):  # it runs in between
            seconds[size], _ = measured([*command, f"quant.size={size}"], Path(folder, size))
            stages = json.loads(Path(folder, size, "out/report.json").read_bytes())["stage_seconds"]
            each = ", ".join(f"{stage} {took:.0f}" for stage, took in stages.items())
            print(f"{size}: {seconds[size]:.0f} s ({each})", flush=True)
        print(
            f"Together they take {seconds[together] / sum(seconds[size] for size in sizes):.2f} of the time."
        )
        names = json.loads(Path(folder, together, "out/report.json").read_bytes())["sizes"]
        for size, name in zip(sizes, names, strict=True):
            files = Path(folder, size, "out/model.gguf"), Path(folder, together, "out", name, "model.gguf")
            print(f"{size}: the files are {'equal' if filecmp.cmp(*files, shallow=False) else 'NOT equal'}")


if __name__ == "__main__":
    main()
