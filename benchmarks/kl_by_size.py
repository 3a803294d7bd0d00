"""KL against file size, for hwqat, AutoRound and llama-quantize with an imatrix, on four kinds of text.

Every file is measured as `hwqat compare` does it. llama.cpp's own KL tool then scores those of the rivals'
sizes. Files in --folder are used again, so empty it after a change to the code.
"""

import argparse
import inspect
import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from autoround_gguf import make_with_autoround
from plot import plot_kl
from quality import as_text, run_context

import hwqat
from hwqat.config.schema import EvalData
from hwqat.evaluation.comparison import Reference
from hwqat.running.comparing import open_rival
from hwqat.sources.source import ModelSource

CONTEXT, CHUNKS = 512, 16
STOCK = "llama-quantize, with an imatrix"
CALIBRATED, TRAINED = "hwqat, calibrated", "hwqat, calibrated and trained"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imatrix_text", help="for llama-imatrix, such as WikiText-2's validation split")
    parser.add_argument("wikitext", help="to measure on: WikiText-2's test split")
    parser.add_argument("gsm8k", help="to measure on: GSM8K's test split, as .jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--rivals", nargs="+", default=["IQ4_XS"], help="types at whose sizes hwqat is trained"
    )
    parser.add_argument("--trained-sizes", nargs="*", default=[], help="at which it is trained too")
    parser.add_argument("--steps", type=int, default=64, help="of that training")
    parser.add_argument("--same-text", action="store_true", help="hwqat reads imatrix_text, and not its own")
    parser.add_argument("--calibration-tokens", type=int)
    parser.add_argument("--types", nargs="*", default=["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M"])
    parser.add_argument("--sizes", nargs="*", default=["80MB"], help="at which hwqat is only calibrated")
    parser.add_argument("--autoround", nargs="*", type=float, default=[5.3], help="its bits a weight")
    parser.add_argument("--also", nargs=2, action="append", default=[], metavar=("NAME", "PATH"))
    parser.add_argument("--tokens", type=int, default=2048, help="to score in each text")
    parser.add_argument("--threads", type=int, default=2, help="for llama.cpp")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--folder", type=Path, default=Path("outputs/kl-by-size"))
    return parser.parse_args()


def llama(tool: str, *arguments: object) -> str:
    command = [f"llama-{tool}", *map(str, arguments)]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=True
    )
    return done.stdout


class Files:
    """Each is made when it is first asked for."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.folder = arguments, Path(arguments.folder)
        self.sizes = "-c", CONTEXT, "-b", CONTEXT, "-t", arguments.threads

    def exact(self) -> Path:
        if not (path := self.folder / "F32.gguf").exists():
            hwqat.export(self.arguments.model, "gguf", source := self.folder / "source.gguf", overwrite=True)
            llama("quantize", source, path, "F32")  # which is quicker than bf16 on most CPUs
        return path

    def stock(self, kind: str) -> Path:
        if not (imatrix := self.folder / "imatrix.gguf").exists():
            text = self.arguments.imatrix_text
            llama("imatrix", "-m", self.exact(), "-f", text, "-o", imatrix, "--chunks", CHUNKS, *self.sizes)
        if not (path := self.folder / f"{kind}.gguf").exists():
            llama("quantize", "--imatrix", imatrix, self.exact(), path, kind, self.arguments.threads)
        return path

    def autoround(self, bits: float) -> Path:
        if not (path := self.folder / f"autoround-{bits:g}.gguf").exists():
            make_with_autoround(
                self.arguments.model, self.arguments.imatrix_text, CHUNKS, CONTEXT, bits, path
            )
        return path

    def ours(self, recipe: str, size: int | str) -> Path:
        folder = self.folder / f"{recipe}-{size}"
        if not (path := folder / "model.gguf").exists():
            config = {"model": self.arguments.model, "target": "llama.cpp", "quant.size": size}
            config |= {"quant.calibration_tokens": self.arguments.calibration_tokens}
            config |= {"data.train": self.arguments.imatrix_text} if self.arguments.same_text else {}
            config |= {"objective": "distill", "train.steps": self.arguments.steps} if recipe == "qat" else {}
            hwqat.run(recipe, self.arguments.device, config | {"output_dir": folder}, overwrite=True)
        return path

    def before_training(self, trained: Path) -> Path:
        if not (path := trained.with_name("calibrated.gguf")).exists():
            hwqat.export(next(trained.parent.glob(".stages/calibrated-*")), "gguf", path)
        return path

    def llama_cpp_kl(self, path: Path) -> str:
        logits, chunks = self.folder / "float.logits", max(1, 2 * self.arguments.tokens // CONTEXT)
        scoring = "-f", self.arguments.wikitext, "--chunks", chunks, "--kl-divergence-base", logits
        if not logits.exists():
            llama("perplexity", "-m", self.exact(), *scoring, *self.sizes)
        log = llama("perplexity", "-m", path, "--kl-divergence", *scoring, *self.sizes)
        mean, error = re.findall(r"Mean +KLD: +([\d.]+) ± +([\d.]+)", log)[0]
        return f"{float(mean):.4f} ± {float(error):.4f}"


def texts(arguments: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Their names and files. The code and the prose are from Python's own library and language reference."""
    yield "WikiText-2", arguments.wikitext
    others = {
        "GSM8K": as_text(arguments.gsm8k),
        "code": "\n".join(map(inspect.getsource, (argparse, inspect, json.decoder, subprocess))),
        "prose": "\n".join(topics.values()),
    }
    for name, text in others.items():
        (path := arguments.folder / f"{name}.txt").write_text(text, encoding="utf-8")
        yield name, str(path)


def main() -> None:
    arguments = parse_arguments()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    files, kinds = Files(arguments), dict.fromkeys([*arguments.rivals, *arguments.types])
    rivals = [files.stock(kind) for kind in arguments.rivals]
    sizes = *(rival.stat().st_size for rival in rivals), *arguments.trained_sizes
    trained = [files.ours("qat", size) for size in sizes]
    calibrated = [files.before_training(path) for path in trained]
    same_size = *rivals, *calibrated, *trained
    entries = [
        *((STOCK, kind, files.stock(kind)) for kind in kinds),
        *(("AutoRound", "", files.autoround(bits)) for bits in arguments.autoround),
        *((CALIBRATED, "", files.ours("quantize", size)) for size in arguments.sizes),
        *((CALIBRATED, "", path) for path in calibrated),
        *((TRAINED, "", path) for path in trained),
        *((name, "", Path(path)) for name, path in arguments.also),
    ]
    run, source = run_context(arguments.device, "fp32"), ModelSource(arguments.model)
    exact, references = run.load_model(source), {}
    for name, text in texts(arguments):
        data = run.open_data(EvalData(eval=text, max_eval_tokens=arguments.tokens), source)
        references[name] = Reference(exact, data.held_out)

    print(f"| | MB | {' | '.join(references)} | llama.cpp's tool |\n" + "|---" * (len(references) + 3) + "|")
    points: dict[str, list[tuple[float, float, str]]] = {}
    for maker, kind, path in entries:
        opened = open_rival(str(path), source, run.context)
        module = opened.load()
        found = [one.compare(opened.name, opened.bytes, module) for one in references.values()]
        points.setdefault(maker, []).append((opened.bytes / 1e6, found[0].kl.value, kind))
        cells = [f"{one.kl.value:.4f} ± {one.kl.error or 0:.4f}" for one in found]
        cells.append(files.llama_cpp_kl(path) if path in same_size else "")
        print(f"| {kind or maker} | {opened.bytes / 1e6:.2f} | {' | '.join(cells)} |", flush=True)
    title = f"{Path(arguments.model).name} on WikiText-2"
    plot_kl(arguments.folder / "kl-by-size.svg", title, "File size in MB", points)


if __name__ == "__main__":
    main()
