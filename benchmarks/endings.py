"""How many of 100 sampled answers loop or never stop, for any chat models that hwqat opens."""

import argparse

from quality import run_context

from hwqat.evaluation.endings import QUESTIONS, count_endings
from hwqat.sources.source import ModelSource


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", help="hub names, or folders such as a run's .stages/calibrated-*"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    run = run_context(arguments.device, "auto")
    print("| Model | Loop | Do not stop |\n|---|---|---|")
    for name in arguments.models:
        source = ModelSource(name)
        found = count_endings(run.load_model(source), source, len(QUESTIONS), arguments.seed)
        print(f"| {name} | {found.looping} | {found.unfinished} |", flush=True)


if __name__ == "__main__":
    main()
