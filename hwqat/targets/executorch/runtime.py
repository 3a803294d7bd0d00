"""Running a `.pte` file in ExecuTorch's runtime."""

from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch
from executorch.runtime import Runtime
from torch import Tensor

from hwqat.targets.target import Predicted

KERNELS = "executorch.extension.llm.custom_ops.custom_ops", "executorch.kernels.quantized"


def predict(path: Path, ids: Tensor) -> Predicted:
    """Run the file as the LLM runner does: a prompt, here the first quarter, then token by token."""
    for name in KERNELS:  # each adds its own to the runtime, which has to be loaded before it
        import_module(name)
    program = Runtime.get().load_program(path)
    forward, prompt = program.load_method("forward"), max(1, len(ids) // 4)
    pieces = [(0, ids[:prompt]), *enumerate(ids[prompt:, None], prompt)]
    logits = [forward.execute([piece[None], torch.tensor([start])])[0].clone() for start, piece in pieces]
    return Predicted(f"ExecuTorch {version('executorch')}", ids, torch.cat(logits), prompt - 1)
