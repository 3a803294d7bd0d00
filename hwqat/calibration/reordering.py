"""Spreading a layer's weightiest input channels over its groups, by reordering the outputs that become them.

Under FP4 a group's largest value is nearly exact, since it sets the scale, and the others are coarse. So each
channel that matters much should lead a group of its own. The model computes the same function.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hwqat.calibration.error_weights import ErrorWeights, normalize_weights
from hwqat.layers.qat_linear import QatLinear
from hwqat.memory.activation_store import ActivationStore


def spread_order(inputs: ActivationStore, reader: QatLinear, weights: ErrorWeights) -> Tensor:
    """Return the channels of the (tokens, in) inputs, dealt out to the groups by their share of the loss."""
    tokens = weights.token_weights(inputs.lengths, fp4_inputs=True)
    energy = torch.stack(
        [own.to(x.device) @ x.float().square() for x, own in zip(inputs, tokens, strict=True)]
    )
    costs = normalize_weights(weights.outputs).to(energy.device) @ reader.matrix.square()
    ranked = (energy.sum(0) * costs).cpu().argsort(descending=True, stable=True)
    rounds = ranked.view(reader.kernels.grid.block_size, -1)
    rounds[1::2] = rounds[1::2].flip(1)  # back and forth, so that the groups' sums come out alike
    return rounds.T.flatten()


def reorder(
    order: Tensor, reader: QatLinear, producers: Sequence[QatLinear], output: Callable[[], Tensor]
) -> bool:
    """Reorder the reader's inputs and the producers' outputs, and return whether that was kept.

    It is kept if the block's float `output` stays the same, as it does in an MLP.
    """
    before = output()

    def apply(order: Tensor) -> None:
        order = order.to(before.device)
        reader.matrix.copy_(reader.matrix[:, order])
        for by_output in (x for one in producers for x in (one.matrix, one.bias) if x is not None):
            by_output.copy_(by_output[order])

    apply(order)
    if (output() - before).norm() <= 1e-4 * before.norm():
        return True
    apply(order.argsort())
    return False
