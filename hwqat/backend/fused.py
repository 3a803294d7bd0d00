"""Finding out whether a fused optimizer works on a device, by trying it."""

from collections.abc import Callable

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {"adamw": AdamW, "adam": Adam, "sgd": SGD}


def fused_step_works(optimizer: str, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether one tiny step with `fused=True` runs, and gives what the host's unfused step gives."""
    try:
        return torch.allclose(step(optimizer, dtype, device, True), step(optimizer, dtype), atol=0.02)
    except Exception:
        return False


def step(
    optimizer: str, dtype: torch.dtype, device: torch.device | str = "cpu", fused: bool = False
) -> torch.Tensor:
    weight = torch.linspace(-1, 1, 8).to(device, dtype)
    weight.grad = weight + 0.5
    OPTIMIZERS[optimizer]([weight], lr=0.25, weight_decay=0.25, fused=fused).step()
    return weight.float().cpu()
