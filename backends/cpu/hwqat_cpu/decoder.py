"""The kernel of `decoder.c`."""

from collections.abc import Sequence
from ctypes import addressof, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from hwqat.plugin import Decoder, Projection
from hwqat_cpu.library import TYPES, Library, floating, require, structure
from hwqat_cpu.packed import PackedLayer

PROJECTIONS = "query", "key", "value", "output", "gate", "up", "down"
NORMS = "attention_norm", "mlp_norm", "query_norm", "key_norm"

Linear = structure(packed=c_void_p, weight=c_void_p, bias=c_void_p, rows=c_int64, width=c_int64, type=c_int64)
Block = structure(**dict.fromkeys(PROJECTIONS, Linear), **dict.fromkeys(NORMS, c_void_p))
Model = structure(
    blocks=c_void_p, norm=c_void_p, head=Linear, depth=c_int64, size=c_int64, eps=c_double, scale=c_double
)


def decoder(library: Library, model: Decoder) -> "Step | None":
    layers = [model.head, *(getattr(block, name) for block in model.blocks for name in PROJECTIONS)]
    return Step(library, model) if all(isinstance(x.weight, Tensor | PackedLayer) for x in layers) else None


class Step:
    def __init__(self, library: Library, model: Decoder) -> None:
        self._library = library
        self._held: list[object] = []  # what the structures point to
        self._blocks = (Block * len(model.blocks))()
        for index, block in enumerate(model.blocks):
            layers = [self._linear(getattr(block, name)) for name in PROJECTIONS]
            self._blocks[index] = Block(*layers, *(self._floats(getattr(block, name)) for name in NORMS))
        parts = addressof(self._blocks), self._floats(model.norm), self._linear(model.head)
        self._model = Model(*parts, len(model.blocks), model.head_size, model.eps, model.head_size**-0.5)
        self._cache: Sequence[Tensor] = ()
        self._addresses: Any = None

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, cache: Sequence[Tensor], position: int
    ) -> Tensor:
        model, capacity = self._model, cache[0].shape[1]
        if cache is not self._cache:
            heads = (block.key.rows // model.size for block in self._blocks)
            shapes = [(count, capacity, model.size) for count in heads for _ in "kv"]
            require([x.shape for x in cache] == shapes, "keys and values for each block")
            require(all(x.dtype == cache[0].dtype and x.is_contiguous() for x in cache), "a uniform cache")
            self._cache, self._addresses = cache, (c_void_p * len(cache))(*(x.data_ptr() for x in cache))
        require(0 <= position < capacity, "room in the cache")
        require(hidden.numel() == model.head.width and cos.numel() == sin.numel() == model.size, "one token")
        logits = torch.empty(model.head.rows, dtype=torch.float32)
        token = hidden.to(torch.float32, copy=True), cos.float(), sin.float()
        dtype = cache[0].dtype
        self._library.call("decode", model, *token, self._addresses, logits, position, capacity, dtype)
        return logits

    def _floats(self, x: Tensor | None) -> int | None:
        if x is None:
            return None
        self._held.append(x := x.float().contiguous())
        return x.data_ptr()

    def _linear(self, projection: Projection) -> Any:
        weight, bias = projection.weight, self._floats(projection.bias)
        if isinstance(weight, Tensor):
            self._held.append(weight := floating(weight))
            return Linear(None, weight.data_ptr(), bias, *weight.shape, TYPES[weight.dtype])
        assert isinstance(weight, PackedLayer)
        self._held += weight, (layer := weight.layer)
        return Linear(addressof(layer), None, bias, layer.rows, layer.width, 0)
