"""Finding out whether a fused optimizer works on a device, by trying it."""

from collections.abc import Callable

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {"adamw": AdamW, "adam": Adam, "sgd": SGD}


def fused_step_works(optimizer: str, dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether two tiny steps with `fused=True` run, and give what the host's unfused ones give."""
    try:
        return torch.allclose(step(optimizer, dtype, device, True), step(optimizer, dtype), atol=0.02)
    except Exception:
        return False


def step(
    optimizer: str, dtype: torch.dtype, device: torch.device | str = "cpu", fused: bool = False
) -> torch.Tensor:
    """Return the weights after two steps, because only the second reads the optimizer's state."""
    start = torch.linspace(-0.5, 0.5, 65)  # whole vectors of any width, and one weight more
    weight = start.to(device, dtype, copy=True)
    memory = {"momentum": 0.5} if optimizer == "sgd" else {"betas": (0.5, 0.75)}
    stepper = OPTIMIZERS[optimizer]([weight], lr=0.25, weight_decay=0.25, fused=fused, **memory)
    for gradient in start + 1, start - 0.75:
        weight.grad = gradient.to(device, dtype)
        stepper.step()
    return weight.float().cpu()
