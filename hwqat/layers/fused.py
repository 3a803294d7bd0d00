"""Putting a backend's kernels into a model's float layers, norms, MLPs and attention.

A module is recognized by what it computes on a probe, so one that only looks the part keeps its own code.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hwqat.kernels import reference
from hwqat.kernels.device import DeviceContext
from hwqat.layers.attention import with_kernels
from hwqat.layers.dense import FastConv1D, FastLinear
from hwqat.layers.qat_weights import weight_rounding
from hwqat.layers.replacing import as_subclass

MLP_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def use_kernels(model: nn.Module, context: DeviceContext, compiled: bool = False) -> None:
    """Put the kernels into a model. If `compiled`, only the matmul: the compiler fuses the rest."""
    kernels = context.model_kernels
    attention_class: Any = cache(lambda kind: with_kernels(kind, context))
    has_matmul = context.matmul is not torch.mm or context.dtype != torch.float32
    for name, module in reversed(list(model.named_modules())):  # a module's children come before it
        if type(module) is nn.Linear:
            if has_matmul and ".lora_" not in name and not weight_rounding(module):  # adapters are too thin
                model.set_submodule(name, FastLinear(module, context.matmul, context.dtype))
        elif type(module) is Conv1D and has_matmul and not weight_rounding(module):
            model.set_submodule(name, fast := as_subclass(module, FastConv1D))
            fast.matmul, fast.compute_dtype = context.matmul, context.dtype
        elif compiled or not name:
            continue
        elif kernels.rms_norm and _is_rms_norm(module):
            model.set_submodule(name, FusedNorm(module, kernels.rms_norm))
        elif kernels.swiglu and _is_swiglu(module):
            model.set_submodule(name, FusedMlp(module, kernels.swiglu))
        elif (kernels.attention or kernels.rotary) and getattr(module, "is_causal", None) is True:
            model.set_submodule(name, as_subclass(module, attention_class(type(module))))


class _Fused(nn.Module):
    def __init__(self, original: nn.Module, kernel: Callable[..., Tensor]) -> None:
        """Take over the parameters, children and settings of `original`."""
        super().__init__()
        vars(self).update(vars(original), kernel=kernel)


class FusedNorm(_Fused):
    kernel: Callable[..., Tensor]
    weight: Tensor

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = *args, *kwargs.values()  # under whatever name the original took it
        dtype = torch.promote_types(x.dtype, self.weight.dtype)
        kernel = self.kernel if x.numel() else reference.rms_norm
        return kernel(x.to(dtype), self.weight.to(dtype), _epsilon(self))


class FusedMlp(_Fused):
    kernel: Callable[..., Tensor]
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        (x,) = *args, *kwargs.values()
        gate, up = self.gate_proj(x), self.up_proj(x)
        kernel = self.kernel if gate.dtype == up.dtype and x.numel() else reference.swiglu
        return self.down_proj(kernel(gate, up))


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
    parts = {"gate_proj": lambda x: x + 0.5, "up_proj": lambda x: x.flip(-1), "down_proj": lambda x: x * 2}
    expected = reference.swiglu(x + 0.5, x.flip(-1)) * 2
    return _computes(module, {"_modules": module._modules | parts}, x, expected)


@torch.no_grad()
def _computes(module: nn.Module, changes: dict[str, Any], x: Tensor, expected: Tensor) -> bool:
    """Return whether a copy of `module`, with `changes` to its attributes, gives that for x in training."""
    if len(inspect.signature(module.forward).parameters) != 1:  # other arguments would do something else
        return False
    twin = copy.copy(module)
    vars(twin).update(changes, training=True)
    try:
        with torch.random.fork_rng([]):
            return torch.allclose(twin.forward(x.clone()), expected, rtol=1e-4, atol=1e-6)
    except Exception:
        return False
