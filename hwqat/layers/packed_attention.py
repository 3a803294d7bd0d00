"""Keeping packed samples apart without a mask of length x length, which is what transformers would build."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

# Short samples attend in groups of up to this many tokens, because each call of a kernel has a cost.
GROUP_TOKENS = 512
WINDOWS = ("sliding_window", "attention_chunk_size")
METADATA = ("__get__", "size", "dim", "numel", "stride", "get_device", "is_floating_point")

Lengths = Sequence[Sequence[int]]
"""The lengths of the samples in each row."""


def takes_sample_mask(config: Any, longest: int) -> bool:
    """Return whether the model leaves attention to torch, and each layer sees a whole sample this long."""
    return config._attn_implementation == "sdpa" and all(longest <= size for size in windows(config))


def windows(config: Any) -> list[int]:
    return [size for name in WINDOWS if (size := getattr(config, name, None))]


def shorter_rows(lengths: Lengths, width: int) -> tuple[Tensor, Tensor]:
    """Rearrange the samples into rows that just hold the longest, for a model that needs the mask itself.

    Returns the old flat index of each position, as (rows, length), and the new one of each old position.
    """
    runs = _groups([size for row in lengths for size in row], max(GROUP_TOKENS, *map(max, lengths)))
    sizes = torch.tensor([sum(run) for run in runs])
    was_filled = (torch.arange(width) < torch.tensor([sum(row) for row in lengths])[:, None]).flatten()
    is_filled = torch.arange(int(sizes.max())) < sizes[:, None]
    sources = torch.zeros_like(is_filled, dtype=torch.long)
    places = torch.zeros_like(was_filled, dtype=torch.long)
    sources[is_filled] = was_filled.nonzero().flatten()
    places[was_filled] = is_filled.flatten().nonzero().flatten()
    return sources, places


def _groups(lengths: Sequence[int], most: int) -> list[list[int]]:
    """Return runs of neighbours with at most `most` tokens. A longer sample is alone."""
    runs: list[list[int]] = []
    room = 0
    for length in lengths:
        if length > room:
            runs.append([])
            room = most
        runs[-1].append(length)
        room -= length
    return runs


class SampleMask(Tensor):
    """Stands for the boolean mask (rows, 1, length, length), which transformers passes on as a prepared one.

    torch's attention, given it, runs on a few samples at a time. Any other operation gets the mask itself.
    """

    runs: list[list[list[int]]]
    masks: list[list[Tensor | None]]
    place: torch.device

    @classmethod
    def of(cls, lengths: Lengths, width: int, device: torch.device) -> "SampleMask":
        mask = torch.ones(len(lengths), 1, 1, 1, dtype=torch.bool, device=device).as_subclass(cls)
        padded = ([*row, width - sum(row)] if sum(row) < width else row for row in lengths)
        mask.runs, mask.place = [_groups(row, GROUP_TOKENS) for row in padded], device
        mask.masks = [[_dense(run, device) if run[1:] else None for run in row] for row in mask.runs]
        return mask

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            if getattr(func, "__name__", None) in METADATA:
                return func(*args, **kwargs)
        if func is scaled_dot_product_attention and len(args) == 3:
            return kwargs.pop("attn_mask").attend(*args, **kwargs)
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs))
        return func(*args, **kwargs)

    def whole(self) -> Tensor:
        return torch.cat([_dense([size for run in row for size in run], self.place) for row in self.runs])

    def attend(self, *heads: Tensor, **options: Any) -> Tensor:
        """Attend within samples. `heads` are the queries, keys and values: (rows, heads, length, size)."""
        sizes = [sum(run) for row in self.runs for run in row]
        masks = [mask for row in self.masks for mask in row]
        # One split, where slices would each fill a gradient of the full size.
        pieces = (x.transpose(1, 2).flatten(0, 1)[None].split(sizes, dim=1) for x in heads)
        outs = []
        for mask, *some in zip(masks, *pieces, strict=True):
            query, key, value = (x.transpose(1, 2) for x in some)
            options |= {"attn_mask": mask, "is_causal": mask is None}
            outs.append(scaled_dot_product_attention(query, key, value, **options).transpose(1, 2))
        return torch.cat(outs, dim=1).view(len(self.runs), -1, *outs[0].shape[2:]).transpose(1, 2)


def _dense(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Return the (1, 1, tokens, tokens) causal mask that keeps samples of these lengths apart."""
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device)
    return (sample[:, None] == sample).tril()[None, None]
