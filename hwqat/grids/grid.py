"""What every grid answers for. A grid is the set of values that a scheme's weights can take.

All arithmetic is fp32, in torchao's order: a code is `round(x * (1 / scale))`, with ties to even.
Dividing by the scale would flip some codes. Every native kernel is held against these classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar

import torch
from torch import Tensor

from hwqat.grids.residuals import WEIGHTS_A_LAUNCH, Levels, ResidualSums, on_device, residual_sums
from hwqat.grids.scheme import Scheme
from hwqat.grids.search import ScaleSearch
from hwqat.grids.tensors import QuantizedWeight, QuantParams, by_rows, row_slices

MIN_SCALE = 2.0**-23  # torchao's floor, for groups of zeros; fp16 holds it too
SEARCHED_AT_ONCE = 1 << 20  # weights, on a CPU


@dataclass(frozen=True)
class Grid(ABC):
    scheme: Scheme

    is_adjustable: ClassVar[bool] = False
    """Whether users may choose its group size, zero points and positive scales."""
    group_sizes: ClassVar[Sequence[int]] = ()
    """The group sizes that users may choose among if it is not adjustable."""
    has_zero_points: ClassVar[bool] = False
    """Whether each group stores the code that stands for zero."""
    learns_scales: ClassVar[bool] = True
    """Whether its scales are fine enough to train. Such scales may also be negative."""
    scale_dtype: ClassVar[torch.dtype | None] = None
    """The dtype that its format prescribes for scales. None: the model's."""
    code_dtype: ClassVar[torch.dtype] = torch.int8
    rows_together: ClassVar[int] = 1
    """How many neighbouring rows share their scales."""
    embedding_schemes: ClassVar[Mapping[str, str]] = {"int4": "w4a16", "int8": "w8a16"}
    """The scheme of the embedding and the head beside it, for each `quant.embedding` that is not float."""

    @property
    @abstractmethod
    def limits(self) -> tuple[float, float]:
        """The least code and the greatest."""

    @property
    @abstractmethod
    def search_factors(self) -> Sequence[float]:
        """The multiples of a group's spanning scale that `search` tries."""

    @abstractmethod
    def nearest(self, x: Tensor, zero_points: Tensor | None = None) -> Tensor:
        """Return the codes, in fp32, of weights that have been divided by their scales."""

    @abstractmethod
    def to_indexes(self, codes: Tensor) -> Tensor:
        """Return each code's rank among all codes, as uint8."""

    @abstractmethod
    def from_indexes(self, indexes: Tensor) -> Tensor: ...

    @property
    def levels(self) -> Levels:
        """All codes, in rising order. Calibration's kernels know a grid by these alone."""
        low, high = self.limits
        return tuple(range(int(low), int(high) + 1))

    @property
    def block_size(self) -> int:
        """The size that must divide the width of a weight."""
        return self.scheme.group_size or 1

    @property
    def rounded_together(self) -> int:
        """How many neighbouring inputs calibration must round in one step."""
        return 1

    @property
    def has_vectors(self) -> bool:
        """Whether a code stands for several weights."""
        return self.rounded_together > 1

    @property
    def is_below_4_bits(self) -> bool:
        return self.scheme.weight_bits < 4

    @property
    def packed_bits(self) -> int:
        """The bits that `pack` gives a code."""
        return self.scheme.weight_bits

    @property
    def reach(self) -> float:
        """How many scales the largest weight of a group is from zero."""
        return max(map(abs, self.limits))

    @property
    def gain_unit(self) -> float:
        """The share by which scales change as the gain that is learnt for them changes by 1.

        The best change shrinks with the rounding error, by half for each further bit. At 4 bits it is less
        than bf16 can hold, so there it is enlarged until the steadiest tenth of the scales reach a new value.
        """
        is_coarse = self.scheme.scale_dtype == torch.bfloat16 and self.scheme.weight_bits == 4
        return 7 / 3 if is_coarse else 2.0 ** (4 - self.scheme.weight_bits)

    @property
    def is_evenly_spaced(self) -> bool:
        """Whether its codes are plain integers, under one level of scales."""
        return self.scheme.codes == "int" and self.block_size == (self.scheme.group_size or 1)

    @property
    def rounds_activations(self) -> bool:
        return self.rounds_tokens or self.rounds_input_groups

    @property
    def rounds_tokens(self) -> bool:
        """Whether inputs become 8-bit codes with a scale for each token, which a product may multiply."""
        return self.scheme.activations is not None

    @property
    def rounds_input_groups(self) -> bool:
        return self.scheme.input_groups is not None

    @property
    def has_fp4_inputs(self) -> bool:
        return self.scheme.is_fp4 and self.rounds_input_groups

    @property
    def stores_input_scale(self) -> bool:
        """Whether a layer keeps one more scale for its inputs, which calibration sets."""
        return self.scheme.input_groups == "nvfp4"

    def bits_per_weight(self, width: int) -> float:
        """Return the bits of each weight, with its share of the scales."""
        return self.scheme.weight_bits + 8 * self.scheme.scale_dtype.itemsize / self._group_size(width)

    def span(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the scales, not yet storable, and any zero points that cover (..., group size) `groups`."""
        low, high = self.limits
        return divide(groups.abs().amax(-1), (high - low) / 2), None

    def storable(self, scales: Tensor) -> Tensor:
        """Return the nearest (out, groups) scales that the scheme can save, in fp32. None is zero."""
        return away_from_zero(scales).to(self.scheme.scale_dtype).float()

    def params_by_range(self, weight: Tensor) -> QuantParams:
        """Return quantization parameters from each group's range, for an (out, in) weight."""
        exact, zero_points = self.span(self.groups(weight))
        scales = self.storable(exact)
        return QuantParams(scales, scales, zero_points)

    def search(
        self, weight: Tensor, importance: Tensor, signed: bool, kernel: ResidualSums = residual_sums
    ) -> QuantParams:
        """Return each group's parameters of least squared error, each input weighted by its `importance`.

        For matrices of one height that lie below each other, `importance` has a row for each.
        """
        groups = self.groups(weight)
        importance = importance.contiguous().view(-1, *groups.shape[1:])
        rows = max(1, (SEARCHED_AT_ONCE if weight.is_cpu else WEIGHTS_A_LAUNCH) // weight.shape[1])
        height = len(groups) // len(importance)
        count = max(1, rows // height)
        found = [
            self._search(ScaleSearch(part.contiguous(), shares, self.levels, kernel), signed)
            for matrices, shares in zip(groups.split(count * height), importance.split(count), strict=True)
            for part in matrices.split(rows)
        ]
        return QuantParams.join(found)

    def encode(self, weight: Tensor, params: QuantParams | None = None) -> QuantizedWeight:
        """Round an (out, in) weight to the nearest codes. The scales of `params` must be storable."""
        params = params or self.params_by_range(weight)
        by_group = params.map(lambda part: part.unsqueeze(-1))
        codes = self.nearest(self._in_units(self.groups(weight), by_group.steps), by_group.zero_points)
        return self.with_params(codes.to(self.code_dtype).flatten(1), params)

    def encode_by_rows(self, weight: Tensor, params: QuantParams | None = None) -> QuantizedWeight:
        """Encode a weight as `encode` does, with no float copy of the whole of it."""
        pieces = [self.encode(weight[rows], params and params.rows(rows)) for rows in row_slices(weight)]
        return QuantizedWeight.join(pieces)

    def with_params(self, codes: Tensor, params: QuantParams) -> QuantizedWeight:
        zero_points = None if params.zero_points is None else params.zero_points.to(torch.int8)
        return QuantizedWeight(codes, params.scales.to(self.scheme.scale_dtype), zero_points)

    def scale_gradient(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        """Return the scales' gradient, in fp32, from that of the weight, which is a code times its scale."""
        shifts = None if weight.offsets is None else weight.offsets.float() / weight.scales.float()
        units = replace(weight, scales=torch.ones_like(weight.scales), offsets=shifts)
        return units.dequantize(torch.float32).mul_(grad).view(*weight.scales.shape, -1).sum(-1)

    def pack(self, codes: Tensor) -> Tensor:
        """Pack (out, in) codes into bytes, each with as many whole codes as fit in it."""
        bits, per_byte = self.packed_bits, 8 // self.packed_bits

        def packed(rows: slice) -> Tensor:
            padded = torch.nn.functional.pad(self.to_indexes(codes[rows]), (0, -codes.shape[1] % per_byte))
            shifted = [part << bits * number for number, part in enumerate(padded.chunk(per_byte, 1))]
            return reduce(torch.bitwise_or, shifted)

        return by_rows(packed, codes)

    def unpack(self, packed: Tensor, width: int) -> Tensor:
        bits = self.packed_bits

        def codes(rows: slice) -> Tensor:
            parts = [packed[rows], *(packed[rows] >> bits * number for number in range(1, 8 // bits))]
            return self.from_indexes(torch.cat(parts, 1)[:, :width] & (2**bits - 1))

        return by_rows(codes, packed)

    def groups(self, weight: Tensor) -> Tensor:
        """Return the weight as (out, groups, group size), in fp32."""
        return torch.unflatten(weight.detach().float(), 1, (-1, self._group_size(weight.shape[1])))

    def _group_size(self, width: int) -> int:
        return self.scheme.group_size or width

    def _in_units(self, groups: Tensor, steps: Tensor) -> Tensor:
        return groups * steps.reciprocal()

    def _search_start(self, groups: Tensor, signed: bool) -> tuple[Tensor, Tensor | None]:
        return self.span(groups)

    def _search(self, search: ScaleSearch, signed: bool) -> QuantParams:
        spanning, zero_points = self._search_start(search.groups, signed)
        tried = self._candidates(spanning)
        tried = self.storable(tried.flatten(0, 1)).view_as(tried)
        best = search.least_error(tried, None if zero_points is None else zero_points.expand_as(tried)).scales
        best = self.storable(best)  # neighbours that share a second scale may have chosen apart
        return QuantParams(best, best, zero_points)

    def _candidates(self, scales: Tensor) -> Tensor:
        """Return the scales times each of the `search_factors`, stacked."""
        return scales * on_device(tuple(self.search_factors), scales.device).view(-1, 1, 1)

    def _fitted_scales(self, search: ScaleSearch) -> Tensor:
        return away_from_zero(
            search.fitted_scales(away_from_zero(self._candidates(self.span(search.groups)[0])))
        )


def divide(x: Tensor, by: float) -> Tensor:
    # CUDA divides by a Python number by multiplying with its reciprocal, which rounds differently.
    return x / torch.full_like(x, by)


def away_from_zero(scales: Tensor) -> Tensor:
    # Ascend has no copysign, and `where` is slow on a CPU.
    sizes = scales.abs().clamp_(min=MIN_SCALE)
    return sizes.addcmul_(sizes, scales.sign().clamp_(max=0), value=2)


def extremes(groups: Tensor) -> Tensor:
    """Return each group's weight of the greatest size, with its sign."""
    return groups.gather(-1, groups.abs().argmax(-1, keepdim=True)).squeeze(-1)
