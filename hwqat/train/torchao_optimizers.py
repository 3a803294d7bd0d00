"""All that hwqat takes from torchao at run time, whose API changes with every release."""

from typing import Any

import torch
from torch import Tensor


def make_adam(
    name: str, parameters: list[Tensor], stochastic_rounding: bool, **settings: Any
) -> torch.optim.Optimizer:
    """`adam` or `adamw`, with `-8bit`, `-4bit` or `-fp8` state, or else in the parameters' dtype.

    torchao quantizes the state of tensors with at least 4,096 elements that fill whole blocks: of 256
    elements, or 128 at 4 bits. Its step always calls `torch.compile`, and its rate must stay a tensor.
    """
    from torchao import optim

    family, _, state = name.partition("-")
    if state:
        kind = getattr(optim, {"adam": "Adam", "adamw": "AdamW"}[family] + state.capitalize())
    else:
        kind = optim._AdamW
    optimizer: Any = kind(parameters, bf16_stochastic_round=stochastic_rounding, **settings)
    optimizer.is_adamw = family == "adamw"  # it has no class for Adam with float state
    return optimizer  # type: ignore[no-any-return]
