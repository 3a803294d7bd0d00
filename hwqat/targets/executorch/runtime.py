"""Running a `.pte` file in ExecuTorch's runtime."""

from importlib import import_module
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import torch
from executorch.runtime import Runtime

from hwqat.targets.probe import Predicted, Probe

KERNELS = "executorch.extension.llm.custom_ops.custom_ops", "executorch.kernels.quantized"


def predict(path: Path, probe: Probe) -> Predicted:
    """Run the file as the LLM runner does: several tokens at once up to each place, or else one."""
    for name in KERNELS:  # each adds its own to the runtime, which has to be loaded before it
        import_module(name)
    program = Runtime.get().load_program(path)
    forward, ends = program.load_method("forward"), [place + 1 for place in probe.places]
    pieces = ((probe.ids[None, start:end], torch.tensor([start])) for start, end in pairwise([0, *ends]))
    logits = torch.cat([forward.execute(list(piece))[0].clone() for piece in pieces])
    stops = program.load_method("get_eos_ids").execute([]) if "get_eos_ids" in program.method_names else []
    unstopped = [one for one in probe.stops if one not in stops]
    return Predicted(f"ExecuTorch {version('executorch')}", logits.log_softmax(-1), unstopped)
