"""Time greedy decoding by hwqat beside transformers' of the float model and llama.cpp's of a GGUF file."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import limits
from alternate import Side, alternate, device_name, print_table
from plot import plot

from hwqat.backend.discovery import select
from hwqat.terminal import hush_imports

FLOAT, LLAMA_CPP, LIMIT = "transformers fp32", "llama.cpp", "reading"
FIRST_ID = 100


def with_transformers(
    name: str, dtype: str, device: str, prompt: int, tokens: int
) -> Callable[[int], object]:
    backend = select(device)
    hush_imports()
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False).to(backend.device)
    ids = torch.arange(FIRST_ID, FIRST_ID + prompt, device=backend.device).unsqueeze(0)
    return lambda _: model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **_greedy(tokens)
    )


def with_hwqat(folder: str, device: str, prompt: int, tokens: int) -> Callable[[int], object]:
    """As `hwqat run generate` loads and runs it."""
    backend = select(device)
    hush_imports()
    import torch

    from hwqat.kernels.device import DeviceContext
    from hwqat.plan_log import PlanLog
    from hwqat.recipe import ModelSource, RunContext, TextGenerator

    backend.activate()
    run = RunContext("generate", DeviceContext.open(backend, log := PlanLog()), log)
    write = TextGenerator(run.load_model(ModelSource(folder)))
    ids = torch.arange(FIRST_ID, FIRST_ID + prompt, device=backend.device).unsqueeze(0)
    return lambda _: write(ids, tokens, **_greedy(tokens))


def with_llama_cpp(
    path: str, threads: int, on_host: bool, prompt: int, tokens: int
) -> Callable[[int], object]:
    """Without the binding's sampler, which would only slow it."""
    import llama_cpp
    import numpy as np

    cores = {"n_threads": threads, "n_threads_batch": threads, "n_gpu_layers": 0 if on_host else -1}
    model = llama_cpp.Llama(path, n_ctx=prompt + tokens, verbose=False, **cores)

    def decode(_: int) -> None:
        model.reset()
        new = list(range(FIRST_ID, FIRST_ID + prompt))
        for _ in range(tokens):
            model.eval(new)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            new = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]

    return decode


def _greedy(tokens: int) -> dict[str, Any]:
    return {"min_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("quantized", nargs="+", help="the folders of runs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the float model")
    parser.add_argument("--gguf", type=Path, help="a file for llama.cpp, through llama-cpp-python")
    parser.add_argument("--prompt", type=int, default=16, help="its length")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=Path("outputs/decode.svg"))
    arguments = parser.parse_args()
    device, lengths = arguments.device, (arguments.prompt, arguments.tokens)
    backend = select(device)
    hush_imports()
    import torch

    from hwqat.models.source import ModelSource

    sides: dict[str, Side] = {}
    sizes: dict[str, int] = {}  # of the weights as they are stored, all of which each token reads
    for name, dtype in {FLOAT: "float32", "transformers bf16": "bfloat16"}.items():
        sides[name] = partial(with_transformers, arguments.model, dtype, device, *lengths)
        sizes[name] = ModelSource(arguments.model).structure.parameters * getattr(torch, dtype).itemsize
    if arguments.gguf:
        on_host = backend.device == torch.device("cpu")
        sides[LLAMA_CPP] = partial(
            with_llama_cpp, str(arguments.gguf), torch.get_num_threads(), on_host, *lengths
        )
        sizes[LLAMA_CPP] = arguments.gguf.stat().st_size
    for folder in arguments.quantized:
        source = ModelSource(folder)
        name = f"hwqat {source.assignment.main.name if source.assignment else 'float'}"
        name += f" ({folder})" * (name in sides)
        sides[name] = partial(with_hwqat, folder, device, *lengths)
        sizes[name] = sum(path.stat().st_size for path in source.folders[0].glob("*.safetensors"))

    timings = alternate(sides | {LIMIT: partial(limits.reading, device)}, arguments.rounds, device)
    bandwidth = limits.READ_BYTES / timings.pop(LIMIT).seconds
    speeds = {name: arguments.tokens / timing.seconds for name, timing in timings.items()}
    columns = {
        "tokens a second": {name: f"{speed:.1f}" for name, speed in speeds.items()},
        f"share of {bandwidth / 1e9:.0f} GB/s": {
            name: f"{sizes[name] * speed / bandwidth:.0%}" for name, speed in speeds.items()
        },
    }
    what = f"{Path(arguments.model).name}, {arguments.tokens} tokens after a prompt of {arguments.prompt}"
    print(what)
    print_table(timings, [name for name in (FLOAT, LLAMA_CPP) if name in timings], device, columns)
    plot(arguments.plot, f"{what}; {device_name(device)}", timings, arguments.tokens)


if __name__ == "__main__":
    main()
