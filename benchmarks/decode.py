"""Time greedy decoding and prompt reading by hwqat, transformers (the float model) and llama.cpp (a GGUF)."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import limits
from alternate import Side, Timing, alternate_tasks, device_name, print_table
from plot import plot

from hwqat.backend.discovery import select
from hwqat.terminal import hush_imports

FLOAT, LLAMA_CPP, LIMIT = "transformers fp32", "llama.cpp", "reading"
FIRST_ID = 100
# No token ends the text, as on llama.cpp's side.
GREEDY: dict[str, Any] = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
FLOAT_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}

Tasks = Sequence[tuple[int, int]]
"""For each: the length of its prompt, and the tokens to write."""


def in_turn(tasks: Tasks, write: Callable[[list[int], int], object]) -> Callable[[int], object]:
    def do(number: int) -> object:
        prompt, tokens = tasks[number % len(tasks)]
        return write([FIRST_ID + n % FIRST_ID for n in range(prompt)], tokens)

    return do


def with_transformers(name: str, dtype: str, device: str, tasks: Tasks) -> Callable[[int], object]:
    backend = select(device)
    hush_imports()
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False).to(backend.device)

    def write(prompt: list[int], tokens: int) -> object:
        ids = torch.tensor([prompt], device=backend.device)
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **GREEDY)

    return in_turn(tasks, write)


def with_hwqat(folder: str, device: str, tasks: Tasks) -> Callable[[int], object]:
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
    return in_turn(
        tasks,
        lambda prompt, tokens: write(torch.tensor([prompt], device=backend.device), tokens, **GREEDY),
    )


def with_llama_cpp(
    path: str, threads: int, on_host: bool, flash: bool, tasks: Tasks
) -> Callable[[int], object]:
    """Without the binding's sampler, which would only slow it."""
    import llama_cpp
    import numpy as np

    cores = {"n_threads": threads, "n_threads_batch": threads, "n_gpu_layers": 0 if on_host else -1}
    model = llama_cpp.Llama(path, n_ctx=max(map(sum, tasks)), flash_attn=flash, verbose=False, **cores)

    def write(new: list[int], tokens: int) -> None:
        model.reset()
        for _ in range(tokens):
            model.eval(new)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            new = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]

    return in_turn(tasks, write)


def _peers(timings: dict[str, Timing]) -> list[str]:
    """llama.cpp counts with the faster of its two kinds of attention."""
    by_speed = sorted(timings, key=lambda name: timings[name].seconds)
    return [FLOAT] * (FLOAT in timings) + [name for name in by_speed if name.startswith(LLAMA_CPP)][:1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("quantized", nargs="+", help="the folders of runs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the float model")
    parser.add_argument("--gguf", type=Path, help="a file for llama.cpp, through llama-cpp-python")
    parser.add_argument("--prompt", type=int, default=16, help="its length, before decoding")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument(
        "--long-prompt", type=int, default=512, help="the length of the one whose reading is timed"
    )
    parser.add_argument(
        "--floats", nargs="*", choices=FLOAT_DTYPES, default=list(FLOAT_DTYPES), help="transformers' sides"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=Path("outputs/decode.svg"))
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2, since the first comes with the prompt")
    device, short = arguments.device, arguments.prompt
    tasks = [(short, arguments.tokens), (short, 1), (arguments.long_prompt, 1)]
    backend = select(device)
    hush_imports()
    import torch

    from hwqat.sources.source import ModelSource

    sides: dict[str, Side] = {}
    sizes: dict[str, int] = {}  # of the weights as they are stored, all of which each token reads
    for name, dtype in ((f"transformers {one}", FLOAT_DTYPES[one]) for one in arguments.floats):
        sides[name] = partial(with_transformers, arguments.model, dtype, device, tasks)
        sizes[name] = ModelSource(arguments.model).structure.parameters * getattr(torch, dtype).itemsize
    if arguments.gguf:
        on_host = backend.device == torch.device("cpu")
        for name, flash in {LLAMA_CPP: False, f"{LLAMA_CPP}, flash attention": True}.items():
            sides[name] = partial(
                with_llama_cpp, str(arguments.gguf), torch.get_num_threads(), on_host, flash, tasks
            )
            sizes[name] = arguments.gguf.stat().st_size
    for folder in arguments.quantized:
        source = ModelSource(folder)
        name = f"hwqat {source.assignment.main.name if source.assignment else 'float'}"
        name += f" ({folder})" * (name in sides)
        sides[name] = partial(with_hwqat, folder, device, tasks)
        sizes[name] = sum(path.stat().st_size for path in source.folders[0].glob("*.safetensors"))

    sides[LIMIT] = partial(limits.reading, device)
    whole, first, reading = alternate_tasks(sides, len(tasks), arguments.rounds, device)
    bandwidth = limits.READ_BYTES / whole.pop(LIMIT).seconds
    del reading[LIMIT]
    # Decoding is what follows the first new token, which the prompt's own pass gives.
    timings = {
        name: replace(all_of_it, seconds=all_of_it.seconds - first[name].seconds)
        for name, all_of_it in whole.items()
    }
    decoded = arguments.tokens - 1
    speeds = {name: decoded / timing.seconds for name, timing in timings.items()}
    columns = {
        "tokens a second": {name: f"{speed:.1f}" for name, speed in speeds.items()},
        "with the prompt's time": {
            name: f"{arguments.tokens / timing.seconds:.1f}" for name, timing in whole.items()
        },
        f"share of {bandwidth / 1e9:.0f} GB/s": {
            name: f"{sizes[name] * speed / bandwidth:.0%}" for name, speed in speeds.items()
        },
    }
    what = f"{Path(arguments.model).name}, {arguments.tokens} tokens after a prompt of {arguments.prompt}"
    print(what)
    print_table(timings, _peers(timings), device, columns)
    print(f"\nReading a prompt of {arguments.long_prompt} tokens, up to the first new one")
    rates = {name: f"{arguments.long_prompt / timing.seconds:.0f}" for name, timing in reading.items()}
    print_table(reading, _peers(reading), device, {"tokens a second": rates})
    plot(arguments.plot, f"{what}; {device_name(device)}", timings, decoded)


if __name__ == "__main__":
    main()
