"""A run's exact match beside that of llama.cpp's own answers, from the run's GGUF file."""

import argparse
import json
from pathlib import Path

from hwqat.evaluation.exact_match import are_equal
from hwqat.targets.gguf.server import serving

CONTEXT = 2048
DEFAULTS = "-ctk", "f16", "-ctv", "f16", "-fa", "auto"  # llama.cpp's own, which hwqat's check replaces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="The runs' data.eval: JSON Lines with prompt and response.")
    parser.add_argument("runs", type=Path, nargs="+", help="Output folders, each with a model.gguf.")
    given = parser.parse_args()
    rows = [json.loads(line) for line in given.rows.read_text(encoding="utf-8").splitlines()]
    for run in given.runs:
        quality, right = json.loads((run / "report.json").read_bytes())["quality"], 0
        with serving(run / "model.gguf", CONTEXT, *DEFAULTS) as ask:
            for row in rows:
                chat = {"messages": [{"role": "user", "content": row["prompt"]}], "temperature": 0}
                (choice,) = ask("/v1/chat/completions", **chat, max_tokens=len(row["response"]) + 16)[
                    "choices"
                ]
                right += are_equal(choice["message"]["content"].strip(), row["response"].strip())
        reported = f"{quality['result']['exact_match'] * quality['answers']:.0f} of {quality['answers']}"
        print(f"{run}: the report has {reported}, and llama.cpp {right} of {len(rows)}", flush=True)


if __name__ == "__main__":
    main()
