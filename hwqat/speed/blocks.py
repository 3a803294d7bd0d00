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
from transformers import AttentionInterface

from hwqat.backend.answers import ModelKernels
from hwqat.backend.plan import Plan
from hwqat.quant.dense import use_matmul
from hwqat.speed import reference
from hwqat.speed.self_check import model_kernels

MLP_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}
# With any of these, attention is more than its causal mask.
ATTENTION_EXTRAS = ("dropout", "position_bias", "softcap", "output_attentions")


def use_kernels(model: nn.Module, plan: Plan) -> None:
    use_matmul(model, plan.matmul, plan.dtype)
    kernels = model_kernels(plan)
    for module in model.modules():
        kind: type = type(module)
        if kernels.rms_norm and _is_rms_norm(module):
            module.__class__ = _mixed(_Norm, kind)
        elif kernels.swiglu and _is_swiglu(module):
            module.__class__ = _mixed(_Mlp, kind)
        elif kernels.attention and getattr(module, "is_causal", None) is True:
            _wrap_sdpa()
        else:
            continue
        vars(module).update(model_kernels=kernels, compute_dtype=plan.dtype)


class _Norm(nn.Module):
    model_kernels: ModelKernels
    weight: Tensor

    def forward(self, x: Tensor) -> Any:
        kernel, dtype = self.model_kernels.rms_norm, torch.promote_types(x.dtype, self.weight.dtype)
        if torch.compiler.is_compiling() or not (kernel and x.numel()):
            return super().forward(x)
        return kernel(x.to(dtype), self.weight.to(dtype), _epsilon(self))


class _Mlp(nn.Module):
    model_kernels: ModelKernels
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def forward(self, x: Tensor) -> Any:
        kernel = self.model_kernels.swiglu
        if torch.compiler.is_compiling() or not (kernel and x.numel()):
            return super().forward(x)
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj((kernel if gate.dtype == up.dtype else reference.swiglu)(gate, up))


@cache
def _mixed(mixin: type, kind: type) -> type[nn.Module]:
    return type(kind.__name__, (mixin, kind), {})


@cache
def _wrap_sdpa() -> None:
    """Under its own name, because models choose their masks by that. Other models' calls pass through."""
    plain = AttentionInterface()["sdpa"]

    def sdpa(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        kernels = None if torch.compiler.is_compiling() else vars(module).get("model_kernels")
        is_plain = attention_mask is None and not args and kwargs.get("is_causal") is not False
        if not (kernels and is_plain and _fits(query, key, value, kwargs)):
            return plain(module, query, key, value, attention_mask, *args, **kwargs)
        scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        out = kernels.attention(*(x.to(module.compute_dtype) for x in (query, key, value)), scale)
        return out.transpose(1, 2).contiguous(), None

    AttentionInterface.register("sdpa", sdpa)


def _fits(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    if any(isinstance(extra, Tensor) or extra for extra in map(options.get, ATTENTION_EXTRAS)):
        return False
    is_decoding = query.shape[2] == 1 and not torch.is_grad_enabled()
    return (
        key.shape == value.shape
        and len(query) == len(key)
        and (is_decoding or query.shape[2] == key.shape[2])
    )


def _epsilon(norm: nn.Module) -> Any:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


def _is_rms_norm(module: nn.Module) -> bool:
    eps, weight = _epsilon(module), module._parameters.get("weight")
    if (
        not isinstance(eps, float)
        or weight is None
        or weight.ndim != 1
        or len(list(module.parameters())) != 1
    ):
        return False
    x, factors = torch.randn(2, 3, len(weight), generator=torch.Generator().manual_seed(0))
    x *= torch.tensor([[eps**0.5], [1.0], [1e3]])
    return _computes(
        module, {"_parameters": {"weight": factors[0]}}, x, reference.rms_norm(x, factors[0], eps)
    )


def _is_swiglu(module: Any) -> bool:
    if module._modules.keys() != MLP_PARTS or module._parameters or list(module.act_fn.parameters()):
        return False
    x = torch.randn(1, 3, 16, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [[0.1], [3.0], [1e4]]
    )
    parts: dict[str, Callable[[Tensor], Tensor]] = {
        "gate_proj": lambda x: x + 0.5,
        "up_proj": lambda x: x.flip(-1),
        "down_proj": lambda x: x * 2,
    }
    stand_ins = module._modules | parts
    return _computes(module, {"_modules": stand_ins}, x, reference.swiglu(x + 0.5, x.flip(-1)) * 2)


@torch.no_grad()
def _computes(module: nn.Module, changes: dict[str, Any], x: Tensor, expected: Tensor) -> bool:
    """Whether a copy of `module` takes x alone, and with `changes` to it gives that in training."""
    code = getattr(type(module).forward, "__code__", None)
    if "forward" in vars(module) or code is None or code.co_argcount != 2:
        return False
    twin = copy.copy(module)
    vars(twin).update(changes, training=True)
    try:
        with torch.random.fork_rng([]):
            return torch.allclose(twin.forward(x.clone()), expected, rtol=1e-4, atol=1e-6)
    except Exception:
        return False
