"""SIGKILL a run at random moments, resume it each time, and compare what it saves with an unbroken run.

The run is QAT of a tiny model with dropout, quantized from a later step on, over several epochs.

python benchmarks/soak_resume.py --kills 50 [--ranks 2]
"""

import argparse
import json
import random
import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from hwqat.testing import make_assets, make_model
from hwqat_conformance.processes import Command, complete, overrides

PARTIALS = {
    "checkpoints/.step_*.partial": "writing a checkpoint",
    ".stages/.trained-*.partial": "writing the model",
}


def outcome(folder: Path) -> dict[str, object]:
    """The bytes of the model's files, and all that was logged apart from time and memory."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return {path.name: path.read_bytes() for path in (folder / "model").iterdir()} | {
        "metrics": [[row[key] for key in ("step", "loss", "lr", "grad_norm", "tokens")] for row in rows],
        "quality": json.loads((folder / "report.json").read_bytes())["quality"],
    }


def soak(folder: Path, kills: int, ranks: int = 1, seed: int = 0) -> Counter[str]:
    """Counts what the kills interrupted, and the runs that finished. Raises if one ends differently."""
    assets, chance, counts = make_assets(folder), random.Random(seed), Counter[str]()
    settings = assets.training(f"[{assets.chat}, self]") | {
        "model": make_model(folder / "dropout", attention_dropout=0.1),
        "data.self_rows": 2,
        "train.steps": 30,
        "train.save_every": 3,
        "quant.start_step": 10,
    }
    arguments = ["run", "qat", "--device=cpu", "--resume", *overrides(settings)]
    complete(["--version"])  # starts the fork server, which is no part of a run's time
    started = time.monotonic()
    complete([*arguments, f"output_dir={folder / 'unbroken'}"], ranks)
    duration, expected, output = time.monotonic() - started, outcome(folder / "unbroken"), folder / "killed"

    def doing(since: float) -> str:
        """A killed run's partial folder stays until the next start clears it, so only a new one counts."""
        for pattern, name in PARTIALS.items():
            with suppress(FileNotFoundError):
                if any(path.stat().st_mtime > since for path in output.glob(f"{pattern}/*")):
                    return name
        return "anything else"

    done = 0
    while done < kills or output.exists():
        since = time.time()
        with Command([*arguments, f"output_dir={output}"], ranks) as run:
            if done < kills:
                time.sleep(chance.uniform(0, 0.8 * duration))
                # Half of the kills wait for a save, which chance alone would seldom hit.
                awaited = "writing the model" if done % 10 == 9 else "writing a checkpoint"
                while done % 2 and run.running and doing(since) != awaited:
                    time.sleep(0.001)
                for process in run.processes:
                    process.kill()
            statuses = run.wait()
            if any(status not in (0, -9) for status in statuses):
                raise SystemExit("\n".join(run.outputs))
        if any(statuses):
            done += 1
            counts[doing(since)] += 1
            continue
        found = outcome(output)
        if differing := [name for name in expected | found if found.get(name) != expected.get(name)]:
            raise SystemExit(f"After {done} kills, these differ from the unbroken run's: {differing}")
        counts["finished with the same bytes"] += 1
        shutil.rmtree(output)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    with TemporaryDirectory() as scratch:
        for what, count in sorted(soak(Path(scratch), **vars(parser.parse_args())).items()):
            print(f"{count:>4}  {what}")
