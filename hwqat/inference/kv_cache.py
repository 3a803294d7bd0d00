"""A KV cache that is allocated ahead. transformers' own copies itself for every token, and its static one
makes attention read the empty part too."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from hwqat.memory.spill import NO_SPILL, Spill

AHEAD = 2048  # tokens to make room for at a time, since most texts stop well short of a generous limit


class ReservedLayer(DynamicLayer):  # type: ignore[misc]
    is_croppable = False

    def __init__(self, most: int, dtype: torch.dtype, spill: Spill) -> None:
        super().__init__()
        self.length = self.capacity = 0
        self.room: list[Tensor] = []
        """The keys and the values, as (rows, heads, capacity, size)."""
        self._most = most
        self._dtype = dtype
        self._spill = spill

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, self.length = self.length, self.length + keys.shape[2]
        if self.length > self.capacity:
            self.lazy_initialization(keys, values)
            self.capacity, before = max(self.length, min(self._most, self.length + AHEAD)), self.room
            shapes = [(*x.shape[:2], self.capacity, x.shape[3]) for x in (keys, values)]
            empty = self._spill.empty if keys.is_cpu else keys.new_empty
            self.room = [empty(shape, dtype=self._dtype) for shape in shapes]
            for room, old in zip(self.room, before, strict=False):
                room[:, :, :start] = old[:, :, :start]
        for room, new in zip(self.room, (keys, values), strict=True):
            room[:, :, start : self.length] = new
        self.keys, self.values = (room[:, :, : self.length] for room in self.room)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length


def takes_cache(model: Any) -> bool:
    """Return whether the model can take this cache: not with a sliding window, a recurrent state or beams."""
    settings = model.generation_config
    if settings.cache_implementation or (settings.num_beams or 1) > 1 or settings.prompt_lookup_num_tokens:
        return False
    has_argument = "cache" in inspect.signature(model.forward).parameters
    if not (has_argument and model._supports_default_dynamic_cache()):
        return False
    return {type(layer) for layer in DynamicCache(config=model.config).layers} == {DynamicLayer}


def reserve(model: Any, most: int, dtype: torch.dtype, spill: Spill = NO_SPILL) -> Any:
    """Return a cache for at `most` so many tokens."""
    cache = DynamicCache(config=model.config)
    cache.layers = [ReservedLayer(most, dtype, spill) for _ in cache.layers]
    return cache
