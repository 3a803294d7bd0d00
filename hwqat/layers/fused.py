"""Putting a backend's kernels into a model's norms, MLPs and attention.

A module is recognized by what it computes on a probe, so one that only looks the part keeps its own code.
So does every module under torch.compile, which fuses them itself.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.backend.hook_results import ModelKernels
from hwqat.kernels import reference
from hwqat.kernels.device import Plan
from hwqat.kernels.model_trials import model_kernels
from hwqat.layers.attention import Rotating, has_plain_rotary, wrap_sdpa
from hwqat.layers.dense import use_matmul

MLP_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def use_kernels(model: nn.Module, plan: Plan) -> None:
    use_matmul(model, plan.matmul, plan.dtype)
    kernels = model_kernels(plan)
    for module in model.modules():
        kind: type = type(module)
        if kernels.rms_norm and _is_rms_norm(module):
            module.__class__ = _mixed(_Norm, kind)
        elif kernels.swiglu and _is_swiglu(module):
            module.__class__ = _mixed(_Mlp, kind)
        elif (kernels.attention or kernels.rotary) and getattr(module, "is_causal", None) is True:
            wrap_sdpa()
            if kernels.rotary and has_plain_rotary(kind.__module__):
                vars(module)["source"] = kind.__module__
                module.__class__ = _mixed(Rotating, kind)
        else:
            continue
        vars(module).update(model_kernels=kernels, compute_dtype=plan.dtype)


class _Norm(nn.Module):
    model_kernels: ModelKernels
    weight: Tensor

    def forward(self, *args: Tensor, **kwargs: Any) -> Any:
        kernel = self.model_kernels.rms_norm
        if not (kernel and _is_plain_call(args, kwargs)):
            return super().forward(*args, **kwargs)
        dtype = torch.promote_types(args[0].dtype, self.weight.dtype)
        return kernel(args[0].to(dtype), self.weight.to(dtype), _epsilon(self))


class _Mlp(nn.Module):
    model_kernels: ModelKernels
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def forward(self, *args: Tensor, **kwargs: Any) -> Any:
        kernel = self.model_kernels.swiglu
        if not (kernel and _is_plain_call(args, kwargs)):
            return super().forward(*args, **kwargs)
        gate, up = self.gate_proj(*args), self.up_proj(*args)
        return self.down_proj((kernel if gate.dtype == up.dtype else reference.swiglu)(gate, up))


def _is_plain_call(args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> bool:
    """As the probe was: with one tensor, which holds something."""
    return not torch.compiler.is_compiling() and len(args) == 1 and not kwargs and args[0].numel() > 0


@cache
def _mixed(mixin: type, kind: type) -> type[nn.Module]:
    return type(kind.__name__, (mixin, kind), {})


def _epsilon(norm: nn.Module) -> Any:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


def _is_rms_norm(module: nn.Module) -> bool:
    eps, weight = _epsilon(module), module._parameters.get("weight")
    if weight is None or weight.ndim != 1 or len(list(module.parameters())) != 1:
        return False
    if not isinstance(eps, float):
        return False
    x, factors = torch.randn(2, 3, len(weight), generator=torch.Generator().manual_seed(0))
    x *= torch.tensor([[eps**0.5], [1.0], [1e3]])
    expected = reference.rms_norm(x, factors[0], eps)
    return _computes(module, {"_parameters": {"weight": factors[0]}}, x, expected)


def _is_swiglu(module: Any) -> bool:
    if module._modules.keys() != MLP_PARTS or module._parameters or list(module.act_fn.parameters()):
        return False
    x = torch.randn(1, 3, 16, generator=torch.Generator().manual_seed(0))
    x *= torch.tensor([[0.1], [3.0], [1e4]])
    parts: dict[str, Callable[[Tensor], Tensor]] = {
        "gate_proj": lambda x: x + 0.5,
        "up_proj": lambda x: x.flip(-1),
        "down_proj": lambda x: x * 2,
    }
    stand_ins = module._modules | parts
    return _computes(module, {"_modules": stand_ins}, x, reference.swiglu(x + 0.5, x.flip(-1)) * 2)


@torch.no_grad()
def _computes(module: nn.Module, changes: dict[str, Any], x: Tensor, expected: Tensor) -> bool:
    """Whether a copy of `module`, with `changes` to its attributes, gives that for x in training."""
    if "forward" in vars(module) or "model_kernels" in vars(module):
        return False
    twin = copy.copy(module)
    vars(twin).update(changes, training=True)
    try:
        with torch.random.fork_rng([]):
            return torch.allclose(twin.forward(x.clone()), expected, rtol=1e-4, atol=1e-6)
    except Exception:
        return False
