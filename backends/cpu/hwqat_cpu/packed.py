"""The layers of `packed.c`, which describes their layout."""

import ctypes
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hwqat.plugin import QuantizedWeight, Scheme
from hwqat_cpu import native

TILE = 16
MAX_GROUP = 1 << 15  # so that a group's integer sum fits in 32 bits
FEW_TOKENS = 16  # with more, expanding the weight for a float matmul is faster, except against VNNI


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("words", "scales")),
        *((name, ctypes.c_int64) for name in ("rows", "width", "group")),
        *((name, ctypes.c_int32) for name in ("bits", "activations", "type", "isa")),
    )


class PackedLayer:
    def __init__(
        self,
        weight: QuantizedWeight,
        scheme: Scheme,
        dtype: torch.dtype,
        instruction_set: str,
        matmul: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        self._rows, self._width = rows, width = weight.codes.shape
        codes, scales = (
            torch.nn.functional.pad(part, (0, 0, 0, -rows % TILE))
            for part in (weight.codes, weight.scales.float())
        )
        if scheme.weight_bits == 8:
            octets = codes.view(torch.uint8) ^ 128
        else:
            halves = (codes + 8).view(torch.uint8).view(len(codes), -1, 2, 4)
            octets = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
        words = octets.contiguous().view(torch.int32)
        self._tensors = [part.view(-1, TILE, part.shape[1]).mT.contiguous() for part in (words, scales)]
        layer = _Layer(
            *(tensor.data_ptr() for tensor in self._tensors),
            *(rows, width, width // scales.shape[1]),
            8 if scheme.weight_bits == 8 else 4,
            (None, "symmetric", "asymmetric").index(scheme.activations),
            native.TYPES[dtype],
            native.instruction_sets().index(instruction_set),
        )
        self._layer = ctypes.byref(layer)
        self._dtype = dtype
        self._matmul = matmul
        self._round = native.kernels(scheme, dtype, instruction_set).fake_quantize_activations
        self._always_packed = scheme.activations is not None and instruction_set == "avx512"

    def __call__(self, x: Tensor) -> Tensor:
        tokens, width = x.shape
        if width != self._width or x.dtype != self._dtype or not x.is_contiguous():
            raise ValueError(f"expected contiguous {self._dtype} rows of {self._width}")
        library, threads, address = native.library(), torch.get_num_threads(), ctypes.c_void_p
        if tokens > FEW_TOKENS and not self._always_packed:
            weight = x.new_empty(width, len(self._tensors[0]) * TILE)
            library.hwqat_packed_expand(self._layer, address(weight.data_ptr()), threads)
            return self._matmul(self._round(x) if self._round else x, weight)[:, : self._rows].contiguous()
        out = x.new_empty(tokens, self._rows)
        operands = address(x.data_ptr()), address(out.data_ptr()), ctypes.c_int64(tokens)
        if library.hwqat_packed_product(self._layer, *operands, threads):
            raise MemoryError
        return out


def packer(
    scheme: Scheme,
    width: int,
    dtype: torch.dtype,
    instruction_set: str,
    matmul: Callable[[Tensor, Tensor], Tensor],
) -> Callable[[QuantizedWeight], PackedLayer] | None:
    group = scheme.group_size or width
    if group % 8 or group > MAX_GROUP:
        return None
    return partial(PackedLayer, scheme=scheme, dtype=dtype, instruction_set=instruction_set, matmul=matmul)
