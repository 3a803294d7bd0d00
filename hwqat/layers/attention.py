"""Getting a backend's kernels into attention modules, whose steps are plain functions of transformers."""

import sys
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from hwqat.backend.hook_results import ModelKernels
from hwqat.kernels import reference

ROTARY = "apply_rotary_pos_emb"
# With any of these, attention is more than its causal mask.
EXTRAS = ("dropout", "position_bias", "softcap", "output_attentions")


class Rotating(nn.Module):
    """For the length of its pass, the rotary function of the model's source file is the backend's."""

    model_kernels: ModelKernels
    compute_dtype: torch.dtype
    source: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)
        names, own = vars(sys.modules[self.source]), _own_rotary(self.source)
        names[ROTARY] = partial(self._rotate, own)
        try:
            return super().forward(*args, **kwargs)
        finally:
            names[ROTARY] = own

    def _rotate(self, own: Any, *args: Tensor, **kwargs: Any) -> Any:
        kernel = self.model_kernels.rotary
        if not kernel or kwargs or len(args) != 4 or args[2].requires_grad:
            return own(*args, **kwargs)
        *heads, cos, sin = args
        if any(x.ndim != 4 or x.shape[2:] != cos.shape[1:] or len(x) < len(cos) for x in heads):
            return own(*args)  # such as one that turns only a part of each head
        return tuple(kernel(x.to(self.compute_dtype), cos, sin) for x in heads)


@cache
def _own_rotary(source: str) -> Any:
    return getattr(sys.modules.get(source), ROTARY, None)


@cache
def has_plain_rotary(source: str) -> bool:
    x, angles = torch.randn(2, 2, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    try:
        turned = _own_rotary(source)(x, -x, *angles)
        expected = reference.rotary(x, *angles)
        return torch.allclose(torch.stack(turned), torch.stack([expected, -expected]), atol=1e-5)
    except Exception:
        return False


@cache
def wrap_sdpa() -> None:
    """Under its own name, because models choose their masks by that. Other models' calls pass through."""
    plain = AttentionInterface()["sdpa"]

    def sdpa(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        kernels = None if torch.compiler.is_compiling() else vars(module).get("model_kernels")
        is_plain = attention_mask is None and not args and kwargs.get("is_causal") is not False
        if not (kernels and kernels.attention and is_plain and _fits(query, key, value, kwargs)):
            return plain(module, query, key, value, attention_mask, *args, **kwargs)
        scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        out = kernels.attention(*(x.to(module.compute_dtype) for x in (query, key, value)), scale)
        return out.transpose(1, 2).contiguous(), None

    AttentionInterface.register("sdpa", sdpa)


def _fits(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    if any(isinstance(extra, Tensor) or extra for extra in map(options.get, EXTRAS)):
        return False
    is_decoding = query.shape[2] == 1 and not torch.is_grad_enabled()
    return (
        key.shape == value.shape
        and len(query) == len(key)
        and (is_decoding or query.shape[2] == key.shape[2])
    )
