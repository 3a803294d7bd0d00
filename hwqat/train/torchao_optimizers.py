"""All that hwqat takes from torchao at run time, whose API changes with every release."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hwqat.backend.hook_results import AdamKernel, AdamStep, Moment

MOMENTS = "exp_avg", "exp_avg_sq"


def make_adam(
    name: str, parameters: list[Tensor], stochastic_rounding: bool, **settings: Any
) -> torch.optim.Optimizer:
    """Return `adam` or `adamw`, with `-8bit`, `-4bit` or `-fp8` state, or else in the parameters' dtype.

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


def step_by_kernel(optimizer: Any, kernel: AdamKernel, parameters: Iterable[Tensor]) -> None:
    """Step with `kernel` on the optimizer's own state, so that either resumes the other's run."""
    (group,) = optimizer.param_groups
    settings = {key: group[key] for key in ("betas", "eps", "weight_decay")}
    for parameter in parameters:
        assert parameter.grad is not None
        state = optimizer.state[parameter]
        state["step"] += 1
        number, lr = int(state["step"]), float(group["lr"])
        step = AdamStep(number=number, lr=lr, decoupled=optimizer.is_adamw, **settings)
        weight, (first, second) = parameter.detach().contiguous(), (_moment(state, key) for key in MOMENTS)
        kernel(weight, parameter.grad.contiguous(), first, second, step)
        if not parameter.is_contiguous():
            parameter.copy_(weight)


def _moment(state: dict[str, Any], key: str) -> Moment:
    if not hasattr(held := state[key], "codes"):
        state[key] = held.contiguous()
        return Moment(state[key])
    kind: Any = type(held)
    return Moment(held.codes.view(torch.uint8), held.scale, _levels(kind, key == MOMENTS[0]))


@cache
def _levels(kind: Any, signed: bool) -> tuple[float, ...]:
    if "qmap" in kind.tensor_attrs:
        return tuple(kind.zeros((256,), signed).qmap.tolist())
    codes = torch.arange(256, dtype=torch.uint8).view(kind.zeros((256,)).codes.dtype)
    return tuple(codes.float().nan_to_num().tolist())  # fp8's NaNs become zeros that are never written


def blank_state(optimizer: Any, parameter: Tensor, key: str) -> Tensor:
    """Return the zeros that any optimizer's first step would make for `parameter`."""
    if hasattr(optimizer, "_new_buffer"):
        return optimizer._new_buffer(parameter, key == "exp_avg")  # type: ignore[no-any-return]
    return torch.zeros_like(parameter)


def state_parts(state: Any) -> dict[str, Tensor]:
    """Return the plain tensors that hold a state, in its own memory."""
    return {"codes": state.codes, "scale": state.scale} if hasattr(state, "codes") else {"values": state}


def state_values(optimizer: Any, key: str, parts: dict[str, Tensor], shape: tuple[int, ...]) -> Tensor:
    """Return the floats that `state_parts` stand for."""
    if "values" in parts:
        return parts["values"]
    state = optimizer._subclass_zeros(torch.empty(shape), key == "exp_avg", optimizer.block_size)
    for name, part in state_parts(state).items():
        part.copy_(parts[name])
    return state.dequantize()  # type: ignore[no-any-return]
