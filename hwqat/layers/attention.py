"""Getting a backend's kernels into attention modules, whose steps are functions that transformers looks up.

A module gets a subclass that runs the same code, but finds those two names in a namespace of its own.
"""

import inspect
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.kernels import reference
from hwqat.kernels.device import DeviceContext

ROTARY, IMPLEMENTATIONS = "apply_rotary_pos_emb", "ALL_ATTENTION_FUNCTIONS"
# With any of these, attention is more than its causal mask.
EXTRAS = ("dropout", "position_bias", "softcap", "output_attentions")


def with_kernels(kind: type[nn.Module], context: DeviceContext) -> type[nn.Module]:
    """Return a subclass of the attention class `kind`, whose `kernel_names` are those that it calls."""
    own, kernels = inspect.unwrap(kind.forward).__globals__, context.model_kernels
    names: dict[str, Any] = {}
    if kernels.rotary and _is_plain_rotary(own.get(ROTARY)):
        names[ROTARY] = partial(_rotate, own[ROTARY], context)
    if kernels.attention and IMPLEMENTATIONS in own:
        names[IMPLEMENTATIONS] = type(own[IMPLEMENTATIONS])()
        # Under the same name, because models choose their masks by that.
        names[IMPLEMENTATIONS]["sdpa"] = partial(_attend, own[IMPLEMENTATIONS]["sdpa"], context)
    forward = _with_globals(kind.forward, names)
    return type(kind.__name__, (kind,), {"forward": forward, "kernel_names": set(names)})


def _with_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    """Return a copy of `function`, through any decorators, for which `names` hide its module's."""
    inner, cells = getattr(function, "__wrapped__", None), function.__closure__
    if inner and cells:
        changed = CellType(_with_globals(inner, names))
        cells = tuple(changed if cell.cell_contents is inner else cell for cell in cells)
    copy = FunctionType(function.__code__, function.__globals__ | names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _is_plain_rotary(function: Any) -> bool:
    x, angles = torch.randn(2, 2, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    try:
        turned, expected = function(x, -x, *angles), reference.rotary(x, *angles)
        return torch.allclose(torch.stack(turned), torch.stack([expected, -expected]), atol=1e-5)
    except Exception:
        return False


def _rotate(own: Any, context: DeviceContext, *args: Tensor, **kwargs: Any) -> Any:
    kernel = context.model_kernels.rotary
    if not kernel or kwargs or len(args) != 4 or args[2].requires_grad:
        return own(*args, **kwargs)
    *heads, cos, sin = args
    if any(x.ndim != 4 or x.shape[2:] != cos.shape[1:] or len(x) < len(cos) for x in heads):
        return own(*args)  # such as one that turns only a part of each head
    return tuple(kernel(x.to(context.dtype), cos, sin) for x in heads)


def _attend(own: Any, context: DeviceContext, module: Any, *args: Any, **kwargs: Any) -> Any:
    kernel, (query, key, value, *more) = context.model_kernels.attention, args
    masks = [mask for mask in (*more, kwargs.get("attention_mask")) if mask is not None]
    extras = [extra for extra in map(kwargs.get, EXTRAS) if isinstance(extra, Tensor) or extra]
    is_decoding = query.shape[2] == 1 and not torch.is_grad_enabled()
    fits = key.shape == value.shape and len(query) == len(key)
    fits &= is_decoding or query.shape[2] == key.shape[2]
    if not (kernel and fits) or masks or extras or kwargs.get("is_causal") is False:
        return own(module, query, key.to(query.dtype), value.to(query.dtype), *more, **kwargs)
    dtype = key.dtype if is_decoding and key.dtype == torch.bfloat16 else context.dtype  # as a cache has them
    query, key, value = (x.to(dtype) for x in (query, key, value))
    out = kernel(query, key, value, kwargs.get("scaling") or query.shape[-1] ** -0.5)
    return out.transpose(1, 2).to(context.dtype).contiguous(), None
