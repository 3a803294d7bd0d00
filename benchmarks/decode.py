"""Time greedy decoding of a quantized model by hwqat beside transformers' of the float one."""

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from alternate import Side, alternate, print_table

from hwqat.backend.discovery import select
from hwqat.terminal import hush_imports

TOKENS = 64


def decoding(folder: str, dtype: str | None, device: str) -> Callable[[int], object]:
    """With a `dtype`, plain transformers. Without, the model as `hwqat run generate` loads it."""
    backend = select(device)
    hush_imports()
    import torch
    from transformers import AutoModelForCausalLM

    computing: Callable[[], AbstractContextManager[Any]] = nullcontext
    if dtype:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False).to(
            backend.device
        )
    else:
        from hwqat.backend.plan import Plan
        from hwqat.formats.source import ModelSource

        backend.activate()
        plan = Plan(backend)
        model, computing = ModelSource(folder).load_for_inference(plan), plan.autocast
    prompt = torch.arange(100, 116, device=backend.device).unsqueeze(0)
    length = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}

    def decode(_: int) -> None:
        with computing():
            model.generate(
                prompt, attention_mask=torch.ones_like(prompt), do_sample=False, pad_token_id=0, **length
            )

    return decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("quantized", help="a run's folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the float model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    sides: dict[str, Side] = {
        "transformers fp32": partial(decoding, arguments.model, "float32", arguments.device),
        "transformers bf16": partial(decoding, arguments.model, "bfloat16", arguments.device),
        "hwqat": partial(decoding, arguments.quantized, None, arguments.device),
    }
    print(f"{TOKENS} tokens after a prompt of 16")
    print_table(alternate(sides, arguments.rounds, arguments.device), "transformers fp32", arguments.device)


if __name__ == "__main__":
    main()
