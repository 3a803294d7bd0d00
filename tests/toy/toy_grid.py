"""A grid as a contributor would add it: a table of values, with two levels of scales."""

from dataclasses import dataclass

import torch

from hwqat.grids.codebook import CodebookGrid
from hwqat.grids.tensors import QuantizedWeight

GROUPS_IN_A_BLOCK, MOST = 4, 31


@dataclass(frozen=True, kw_only=True)
class TwoLevelWeight(QuantizedWeight):
    block_scales: torch.Tensor
    """(out, blocks), fp16. Each of `scales` is its block's times a 6-bit integer."""


class ToyGrid(CodebookGrid):
    values = (-100, -70, -48, -32, -20, -11, -4, 0, 4, 11, 20, 32, 48, 70, 85, 100)
    scale_dtype = torch.float32
    embedding_schemes = dict.fromkeys(("auto", "int4"), "toy")

    @property
    def block_size(self):
        return GROUPS_IN_A_BLOCK * self.scheme.group_size

    def bits_per_weight(self, width):
        return 4 + 8 / self.scheme.group_size + 16 / self.block_size

    def storable(self, scales):
        shared = self._block_scales(scales).float().repeat_interleave(GROUPS_IN_A_BLOCK, 1)
        return (scales / shared).abs().round().clamp(1, MOST).copysign(scales) * shared

    def encode(self, weight, params=None):
        plain = super().encode(weight, params)
        return TwoLevelWeight(plain.codes, plain.scales, block_scales=self._block_scales(plain.scales))

    def _block_scales(self, scales):
        return (scales.abs().unflatten(1, (-1, GROUPS_IN_A_BLOCK)).amax(-1) / MOST).clamp(min=2.0**-24).half()
