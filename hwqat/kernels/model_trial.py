"""The trials of a backend's `ModelKernels`, whose reference runs in fp32."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from math import ceil
from typing import Any

import torch
from torch import Tensor

from hwqat.backend.hook_results import Decoder, DecoderBlock, Matmul, Projection, TensorFunction
from hwqat.grids.activations import fake_quantize_activations
from hwqat.grids.grid import Grid
from hwqat.grids.tensors import QuantizedWeight
from hwqat.kernels import reference
from hwqat.kernels.self_check import UNCHECKED, Mismatch, Trial

MODEL_KERNELS = (
    "rms_norm",
    "swiglu",
    "rotary",
    "attention",
    "token_losses",
    "decoder",
    "int8_linear",
    "int8_matmul",
)
FLIPPED = 0.03  # what a few activations that round the other way do to a small model's logits


@dataclass(frozen=True)
class ModelTrial(Trial):
    tokens: int = 37
    head_size: int = 64
    heads: int = 4
    kv_heads: int = 2
    packing: tuple[Grid, Callable[[int, int], Any]] | None = None
    """For the decoder's layers: a grid, and for outputs and inputs a `packed_linear`. None: float."""
    _random: torch.Generator = field(default_factory=torch.Generator, compare=False)

    def fault(self, kernels: Any, name: str) -> str | None:
        self._random.manual_seed(0)
        with torch.enable_grad():
            return super().fault(kernels, name)

    def _sample(self, *shape: int, size: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return (torch.randn(shape, generator=self._random) * size).to(dtype or self.dtype)

    def _compare(
        self, found: Tensor, expected: Tensor, slack: float = 0.0, dtype: torch.dtype | None = None
    ) -> None:
        tolerance = max(slack, 2e-5, 2 * torch.finfo(self.dtype).eps)
        typical = expected.square().mean().sqrt().clamp(min=0.1)
        self._expect(found, expected, tolerance * (expected.abs() + 2 * typical), dtype)

    def _try_both_ways(
        self, kernel: Callable[..., Tensor], definition: Callable[..., Tensor], *inputs: Tensor
    ) -> None:
        given = [x.to(self.device, copy=True).requires_grad_() for x in inputs]
        exact = [x.to(torch.float32, copy=True).requires_grad_() for x in inputs]
        found, expected = kernel(*given), definition(*exact)
        self._compare(found, expected, dtype=inputs[0].dtype)
        grad = self._sample(*expected.shape, dtype=found.dtype)
        slopes = torch.autograd.grad(found, given, grad.to(self.device))
        for slope, wanted in zip(slopes, torch.autograd.grad(expected, exact, grad.float()), strict=True):
            self._compare(slope, wanted)
        self._expect_unchanged(given, inputs)

    def _try_rms_norm(self, kernel: Callable[..., Tensor]) -> None:
        width = self.heads * self.head_size
        for dtype in dict.fromkeys((torch.float32, self.dtype)):
            x = self._sample(2, self.tokens, width, size=0.1, dtype=dtype)
            definition, weight = partial(reference.rms_norm, eps=1e-2), self._sample(width, dtype=dtype)
            self._try_both_ways(lambda *xs: kernel(*xs, 1e-2), definition, x, weight)

    def _try_swiglu(self, kernel: Callable[..., Tensor]) -> None:
        gate, up = self._sample(2, 1, self.tokens, self.head_size, size=3)
        gate[0, 0, :2] = torch.tensor([-200, 20])
        self._try_both_ways(kernel, reference.swiglu, gate, up)

    def _try_rotary(self, kernel: Callable[..., Tensor]) -> None:
        x = self._sample(2, self.tokens, self.heads, self.head_size).transpose(1, 2)

        def try_with(cos: Tensor, sin: Tensor) -> None:
            angles = cos.to(self.device), sin.to(self.device)
            self._try_both_ways(lambda x: kernel(x, *angles), partial(reference.rotary, cos=cos, sin=sin), x)

        for rows, dtype in (1, torch.float32), (2, self.dtype):
            try_with(*self._sample(2, rows, self.tokens, self.head_size, size=0.5, dtype=dtype))

    def _try_attention(self, kernel: Callable[..., Tensor]) -> None:
        scale = 2 * self.head_size**-0.5
        query, key, value = (
            self._sample(2, self.tokens, heads, self.head_size).transpose(1, 2)
            for heads in (self.heads, self.kv_heads, self.kv_heads)
        )
        definition = partial(reference.attention, scale=scale)
        self._try_both_ways(lambda *xs: kernel(*xs, scale), definition, query, key, value)
        last = query[:, :, -1:], key, value
        found = kernel(*(x.to(self.device) for x in last), scale)
        self._compare(found, definition(*(x.float() for x in last)))

    def _try_token_losses(self, kernel: Callable[..., tuple[Tensor, Tensor]]) -> None:
        words = 17 * self.head_size + 3
        targets = torch.randint(words, (self.tokens,), generator=self._random)
        targets[0] = words - 1
        for dtype in dict.fromkeys((torch.float32, self.dtype)):
            logits, taught = self._sample(2, self.tokens, words, size=4, dtype=dtype) - 50
            for teacher, share in (None, 0.0), (taught, 0.75):
                given = [x if x is None else x.to(self.device, copy=True) for x in (logits, targets, teacher)]
                expected = reference.token_losses(logits, targets, teacher, share)
                for found, wanted in zip(kernel(*given, share), expected, strict=True):
                    self._compare(found, wanted)

    def _try_int8_linear(self, kernel: Callable[[Tensor], TensorFunction]) -> None:
        self._try_int8_matmul(lambda x, matrix: kernel(matrix.T)(x))

    def _try_int8_matmul(self, kernel: Matmul) -> None:
        width = self.heads * self.head_size + 3
        x, weight = self._sample(self.tokens, width), self._sample(self.head_size + 1, width)
        x[0] = weight[0] = 3  # whose product is the largest that their ranges allow
        bound = 0.04 * torch.outer(x.float().norm(dim=1), weight.float().norm(dim=1))
        for given, stored in product(*((one, one.T.contiguous().T) for one in (x, weight))):
            found = kernel(given.to(self.device), stored.to(self.device).T)
            self._expect(found, x.float() @ weight.float().T, bound, self.dtype)

    def _try_decoder(self, kernel: Callable[[Decoder], Any]) -> None:
        size, position = self.head_size, self.tokens - 1
        theirs, ours = self._decoders()
        if (step := kernel(theirs)) is None:
            raise Mismatch(UNCHECKED)
        cache = list(self._sample(2 * len(ours.blocks), self.kv_heads, self.tokens + 1, size))
        given = [x.to(self.device, copy=True) for x in cache]
        slack = FLIPPED if self.packing and self.packing[0].rounds_tokens else 0.0
        for place in (position, position + 1):
            angles = self._sample(size // 2, dtype=torch.float32).repeat(2)
            token = self._sample(len(ours.norm)), angles.cos(), angles.sin()
            found = step(*(x.to(self.device) for x in token), given, place)
            self._compare(found, reference.decode(ours, *token, cache, place), slack)
        self._compare(torch.stack(given), torch.stack(cache).float(), slack)

    def _decoders(self) -> tuple[Decoder, Decoder]:
        """Return one model on the device and for the reference. Its second block has every optional part."""
        unit = self.packing[0].block_size if self.packing else 1
        size, (width, inner) = self.head_size, (ceil(least / unit) * unit for least in (96, 160))
        wide, narrow = self.heads * size, self.kv_heads * size
        shapes = {"query": (wide, width), "key": (narrow, width), "value": (narrow, width)}
        shapes |= {"output": (width, wide), "gate": (inner, width), "up": (inner, width)}
        shapes["down"] = width, inner

        @cache
        def tensor(name: object, *shape: int) -> Tensor:
            is_matrix = len(shape) == 2
            return self._sample(*shape, size=shape[1] ** -0.5 if is_matrix else 0.3) + (not is_matrix)

        def build(device: torch.device, native: bool) -> Decoder:
            def layer(name: object, out: int, inputs: int, biased: bool) -> Projection:
                weight = self._weight(tensor(name, out, inputs), device, native)
                return Projection(weight=weight, bias=tensor(name, out).to(device) if biased else None)

            def block(full: bool) -> DecoderBlock:
                norms = {"attention_norm": width, "mlp_norm": width}
                norms |= {"query_norm": size, "key_norm": size} if full else {}
                parts: dict[str, Any] = {name: layer((name, full), *shapes[name], full) for name in shapes}
                parts |= {name: tensor((name, full), count).to(device) for name, count in norms.items()}
                return DecoderBlock(**parts)

            norm, head = tensor("norm", width).to(device), layer("head", 75, width, False)
            return Decoder(blocks=(block(False), block(True)), norm=norm, head=head, head_size=size, eps=1e-2)

        return build(self.device, True), build(torch.device("cpu"), False)

    def _weight(self, weight: Tensor, device: torch.device, native: bool) -> Tensor | TensorFunction:
        grid, packer = self.packing or (None, None)
        pack: Callable[[QuantizedWeight], TensorFunction] | None = packer and packer(*weight.shape)
        if grid is None or pack is None:
            return weight.to(device)
        coded = grid.encode(weight)
        if native:
            return pack(coded.to(device))
        return lambda x: fake_quantize_activations(x, grid.scheme, x.dtype) @ coded.dequantize(x.dtype).T
