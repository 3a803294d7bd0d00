"""Conformance, the kernels' self-checks and the benchmarks on one page. It needs no network.

python benchmarks/hardware.py                        the best device here
python benchmarks/hardware.py cpu --simulate cuda    those that are named

The model is random, so the times are real and the losses mean nothing.
"""

import argparse
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from io import StringIO
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.markdown import Markdown

from hwqat.backend import discovery
from hwqat.terminal import hush_imports, say
from hwqat_conformance import launch, matrix
from hwqat_conformance.results import Column, Result, Target

HERE = Path(__file__).parent
# A model's width, MLP, blocks and vocabulary; a step's rows and their length; tokens to decode; rounds.
SIZES = {
    "accelerator": (2048, 8192, 8, 49152, 4, 1024, 64, 7),
    "cpu": (576, 1536, 10, 16384, 2, 256, 32, 5),
    "simulated": (64, 128, 1, 320, 1, 32, 2, 1),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backends", nargs="*")
    parser.add_argument("--simulate", action="append", default=[], metavar="NAME")
    parser.add_argument("--page", type=Path, default=Path("outputs/hardware.html"))
    return parser.parse_args()


def commands(target: Target, folder: Path) -> dict[str, list[object]]:
    """Python's arguments, by what they show. Later ones read what earlier ones wrote."""
    hush_imports()
    import torch

    from hwqat.testing import make_model

    kind = "simulated" if target.simulated else "cpu" if target.name == "cpu" else "accelerator"
    width, mlp, blocks, vocabulary, rows, length, tokens, rounds = SIZES[kind]
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": blocks}
    sizes |= {"vocab_size": vocabulary, "max_position_embeddings": max(length, 256)}
    sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // 64)
    model = make_model(folder / "model", "llama", torch.bfloat16, initializer_range=0.02, **sizes)
    (text := folder / "text.txt").write_text("\n".join(topics.values()), encoding="utf-8")
    run = "-m", "hwqat", "run", "--device", target.name
    common = "--model", model, "--device", target.name, "--rounds", rounds, "--plot", folder / "plot.svg"
    sides = "plain", "torchao", f"qat quant.calibration_tokens={rows * length}"
    mixed, made = "quant.layers=o_proj=w4a16,down_proj=w8a8", f"output_dir={folder / 'run'}"
    return {
        "the kernels that pass their self-check": [*run, "qat", "--dry-run", f"model={model}", mixed, made],
        f"a training step on {rows} x {length} tokens": [
            *(HERE / "step.py", text, *common, "--rows", rows, "--length", length),
            *(f"--side={side}" for side in sides),
        ],
        "calibration's KL against its time": [
            *(HERE / "kl_by_time.py", text, text, "--model", model, "--device", target.name),
            *("--plot", folder / "plot.svg", "--tokens", length, "--w4a16", 8 * rows * length),
        ],
        "rounding the model": [*run, "quantize", f"model={model}", "quant.init=rtn", "data.eval=null", made],
        "decoding": [
            HERE / "decode.py",
            folder / "run",
            *common,
            "--tokens",
            tokens,
            "--long-prompt",
            length,
        ],
    }


def measured(column: Column, sections: dict[str, str]) -> Column:
    """With a result for each command, whose output goes into `sections`."""
    target, results = column.target, list(column.results)
    environment = os.environ | {discovery.SIMULATE: target.name * target.simulated, "HF_HUB_OFFLINE": "1"}
    with TemporaryDirectory() as folder:
        for title, arguments in {} if target.absence else commands(target, Path(folder)).items():
            say(f"{target.label}: {title}")
            command = [sys.executable, *map(str, arguments)]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
            if done.returncode:
                results.append(
                    Result("benchmarks", title, "failed", f"status {done.returncode}", done.stderr)
                )
                continue
            results.append(Result("benchmarks", title, "passed"))
            caution = "Simulated on the CPU, not run on hardware: times and memory mean nothing.\n\n"
            sections[f"{target.label}: {title}"] = caution * target.simulated + aligned(done.stdout)
    return Column(target, tuple(results))


def aligned(output: str) -> str:
    if "|---" not in output:
        return output
    Console(file=(text := StringIO()), width=130).print(Markdown(output))
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def main() -> None:
    given = parse_arguments()
    names = given.backends or ([] if given.simulate else [discovery.select("auto").name])
    versions = [f"{name} {version(name)}" for name in ("hwqat", "torch", "torchao", "transformers")]
    sections = {
        "Software": "\n".join([platform.platform(), f"Python {platform.python_version()}", *versions])
    }
    checked = launch.check(launch.targets(names, given.simulate), "", min(os.cpu_count() or 1, 4))
    columns = [measured(column, sections) for column in checked]
    matrix.show(columns)
    given.page.parent.mkdir(parents=True, exist_ok=True)
    given.page.write_text(matrix.as_html(columns, sections), encoding="utf-8")
    print(f"Wrote {given.page}")
    raise SystemExit(not all(column.passed for column in columns))


if __name__ == "__main__":
    main()
