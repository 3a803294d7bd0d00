"""One gradient for a tied embedding and head. Autograd would fill a second of that size for the few rows
that were looked up, and add the two."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.layers.qat_weights import weight_rounding


class _Lookup(torch.autograd.Function):
    """Gives the rows, and an alias of the embedding for the head. Their gradients then arrive together."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        ctx.padding = padding
        return nn.functional.embedding(ids, weight), weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, grad_head: Tensor) -> tuple[Tensor, None, None]:
        # Repeated ids are summed first: a GPU's index_add_ would take them in any order.
        distinct, places = ctx.saved_tensors[0].unique(return_inverse=True)
        sums = torch.ops.aten.embedding_dense_backward(grad_rows, places, len(distinct), -1, False)
        if ctx.padding is not None:
            sums *= (distinct != ctx.padding).unsqueeze(1)
        return grad_head.contiguous().index_add_(0, distinct, sums), None, None


def tied_lookup(
    embedding: nn.Module, head: nn.Module, aliases: list[Tensor]
) -> Callable[[Tensor], Tensor] | None:
    """Return what to call for the embedding, if anything. It leaves the head's weight in `aliases`."""
    if type(embedding) is not nn.Embedding or weight_rounding(embedding):
        return None
    if not (torch.is_grad_enabled() and embedding.weight.requires_grad):
        return None

    def look_up(ids: Tensor) -> Any:
        if aliases or embedding.weight is not head.weight:
            return embedding(ids)
        rows, alias = _Lookup.apply(embedding.weight, ids, embedding.padding_idx)
        aliases.append(alias)
        return rows

    return look_up
