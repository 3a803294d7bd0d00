"""The learning rate, as a function of the step alone."""

import math

from hwqat.config.schema import Optimizer


def learning_rate(config: Optimizer, step: int, steps: int) -> float:
    """Return the rate of a `step`, which counts from 0. None is zero, which would waste the step."""
    assert config.lr is not None
    warmup = steps // 20 if config.warmup_steps is None else config.warmup_steps
    if step < warmup:
        return config.lr * (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * shares[config.schedule]
