"""The plan's memory estimate beside the measured peak, and what each rank holds, on a real model.

python benchmarks/sharded_memory.py RECIPE --ranks 1 2 KEY=VALUE ...
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    given = parser.parse_args()
    for ranks in given.ranks:
        with TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "hwqat", "run", given.recipe, f"--nproc-per-node={ranks}"]
            command += ["train.steps=3", "data.max_eval_tokens=256", *given.settings, f"output_dir={folder}"]
            subprocess.run(command, check=True, stdout=sys.stderr)
            report = json.loads(Path(folder, "report.json").read_bytes())
            print(f"{ranks} rank(s)\n  estimate  {report['plan']['decisions']['memory']}")
            print(f"  peak      {report['speed']['peak_memory_bytes'] / 1e9:.2f} GB")
            # Each rank writes the parameters and optimizer state that it holds to a file of its own.
            for path in sorted(Path(folder).glob("checkpoints/*/*.distcp")):
                print(f"  rank {path.name.split('_')[2]} holds {path.stat().st_size / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
