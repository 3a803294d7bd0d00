"""Scales that learn at a sound pace from the optimizer's one rate."""

from dataclasses import replace

import torch
from torch import Tensor

from hwqat.grids.tensors import QuantParams
from hwqat.layers.qat_linear import QatLinear


class RelativeScalesLinear(QatLinear):
    """Its parameter `scales` holds how far each scale has moved from its spacing, in the weight's units.

    Adam moves every parameter about as far in a step. An 8-bit scale is a hundredth of a weight, so the
    scale itself would be thrown about. Here a step changes a scale by about the share by which it changes a
    typical weight, at any bit width. Weight decay pulls a scale back to where it started, and not to zero.
    """

    def set_fit(self, fit: QuantParams) -> None:
        super().set_fit(replace(fit, scales=torch.zeros_like(fit.scales), spacing=fit.scales))

    def learnt_scales(self) -> Tensor:
        assert self.spacing is not None
        spacing = self.spacing.float()
        typical_weight = spacing.abs().mean() * self.kernels.grid.reach / 2
        return spacing + spacing * (self.scales / typical_weight)
