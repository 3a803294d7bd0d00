"""KL against the CPU time of making a model, for hwqat and for the fastest peers that are installed.

Each maker runs as a process of its own and reads the same text. hwqat makes w4a16 models beside
llm-compressor's, and GGUF files of the size of llama-quantize's.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

from plot import plot_kl
from quality import run_context

import hwqat
from hwqat.backend.discovery import select
from hwqat.config.schema import EvalData
from hwqat.evaluation.comparison import Reference
from hwqat.running.comparing import open_rival
from hwqat.sources.source import ModelSource

HERE = Path(__file__).parent
CHUNKS, CONTEXT, ROW = 16, 512, 256
LEAST_MEASURING = "data.max_eval_tokens=256", "report_samples=0"  # the peers measure nothing


@dataclass(frozen=True)
class Made:
    maker: str
    tokens: int
    path: Path
    cpu_seconds: float
    seconds: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="to calibrate on, such as WikiText-2's validation split")
    parser.add_argument("held_out", help="to measure on, such as WikiText-2's test split")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-cpp", type=Path, help="a folder with its tools, built for this CPU")
    parser.add_argument(
        "--peers", help="the Python of an environment with llmcompressor, auto-round and gguf"
    )
    parser.add_argument("--w4a16", nargs="*", type=int, default=[4096, 16384], help="hwqat's tokens")
    parser.add_argument("--gguf", nargs="*", type=int, default=[2048, 16384], help="hwqat's tokens")
    parser.add_argument("--tokens", type=int, default=2048, help="to score in each text")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--device", default="auto")
    parser.add_argument("--plot", type=Path, default=Path("outputs/kl-by-time.svg"))
    return parser.parse_args()


def make_all(given: argparse.Namespace, folder: Path) -> Iterator[Made]:
    def made(maker: str, tokens: int, path: Path, *commands: list[object]) -> Made:
        before, started = os.times(), time.perf_counter()
        for command in commands:
            environment = os.environ | {"OMP_NUM_THREADS": str(given.threads)}
            subprocess.run(list(map(str, command)), env=environment, stdout=sys.stderr, check=True)
        used = sum(os.times()[2:4]) - sum(before[2:4])
        return Made(maker, tokens, path, used, time.perf_counter() - started)

    def ours(maker: str, tokens: int, result: str, *settings: str) -> Made:
        run = [sys.executable, "-m", "hwqat", "run", "quantize", "--device", given.device, *settings]
        run += [f"model={given.model}", f"data.train={given.text}", *LEAST_MEASURING]
        run += [f"quant.calibration_tokens={tokens}", f"output_dir={(own := folder / f'{result}-{tokens}')}"]
        return made(maker, tokens, own / result, run)

    for tokens in given.w4a16:
        yield ours("hwqat, w4a16", tokens, "model", "quant.scheme=w4a16")
    if given.peers:
        script, most, path = HERE / "llm_compressor_gptq.py", max(given.w4a16), folder / "gptq"
        dtype = "bfloat16" if "bf16" in select(given.device).capabilities.fast_dtypes else "float32"
        command = [given.peers, script, given.model, given.text, most // ROW, ROW, path, dtype]
        yield made("llm-compressor GPTQ, w4a16", most, path, command)
    if not given.llama_cpp:
        return
    # The conversion is not timed: a user may download its result.
    hwqat.export(given.model, "gguf", source := folder / "source.gguf")
    imatrix, stock, tools = folder / "imatrix.gguf", folder / "stock.gguf", given.llama_cpp
    gather = [tools / "llama-imatrix", "-m", source, "-f", given.text, "-o", imatrix, "--no-ppl"]
    gather += ["--chunks", CHUNKS, "-c", CONTEXT, "-b", CONTEXT, "-t", given.threads]
    quantize = [tools / "llama-quantize", "--imatrix", imatrix, source, stock, "IQ4_XS", given.threads]
    yield made("llama.cpp, IQ4_XS", CHUNKS * CONTEXT, stock, gather, quantize)
    for tokens in given.gguf:
        yield ours(
            "hwqat, GGUF", tokens, "model.gguf", "target=llama.cpp", f"quant.size={stock.stat().st_size}"
        )
    if given.peers:
        script, path = HERE / "autoround_gguf.py", folder / "autoround.gguf"
        command = [given.peers, script, given.model, given.text, CHUNKS, CONTEXT, 5.3, path]
        yield made("AutoRound, GGUF", CHUNKS * CONTEXT, path, command)


def main() -> None:
    given, points = parse_arguments(), dict[str, list[tuple[float, float, str]]]()
    run, source = run_context(given.device, "fp32"), ModelSource(given.model)
    with TemporaryDirectory() as folder:
        (prose := Path(folder, "prose.txt")).write_text("\n".join(topics.values()), encoding="utf-8")
        exact, references = run.load_model(source), []
        for text in given.held_out, str(prose):
            data = run.open_data(EvalData(eval=text, max_eval_tokens=given.tokens), source)
            references.append(Reference(exact, data.held_out))
        print("| | Tokens | MB | CPU seconds | Seconds | KL | KL on prose |\n" + "|---" * 7 + "|")
        for one in make_all(given, Path(folder)):
            opened = open_rival(str(one.path), source, run.context)
            module = opened.load()
            kls = [reference.compare(opened.name, opened.bytes, module).kl.value for reference in references]
            cells = (
                f"{one.tokens:,}",
                f"{opened.bytes / 1e6:.1f}",
                f"{one.cpu_seconds:.0f}",
                f"{one.seconds:.0f}",
            )
            print(f"| {one.maker} | {' | '.join(cells)} | {kls[0]:.4f} | {kls[1]:.4f} |", flush=True)
            seconds = one.cpu_seconds if run.context.device.type == "cpu" else one.seconds
            points.setdefault(one.maker, []).append((seconds, kls[0], f"{opened.bytes / 1e6:.0f} MB"))
    unit = "CPU seconds" if run.context.device.type == "cpu" else "Seconds"
    plot_kl(
        given.plot, f"{Path(given.model).name} on {Path(given.held_out).stem}", f"{unit} to make it", points
    )


if __name__ == "__main__":
    main()
