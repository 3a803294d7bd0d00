"""The sums over a layer's inputs that smoothing, the size budget and the solver read."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hwqat.calibration.factor import Factor
from hwqat.kernels.device import DeviceContext

DAMPING = 0.002  # of the inputs' mean energy
SHRINKAGE = 0.3  # of each input's own energy, times the sample's noise: the root of width / tokens
DRIFT_SHARE = 0.75  # undoing all of the earlier layers' error would fit the sample
SAMPLED_TOKENS = 4096


class LayerStatistics:
    """Weighted sums over the tokens that a matrix sees in the quantized model, x, and in the float one, f.

    They are the Gram matrix `x.T @ x` and the drift `(f - x).T @ x`, for each of a batch of matrices.
    """

    def __init__(self, matrices: Tensor, context: DeviceContext, prior_tokens: int = 0) -> None:
        """Start at zero, for fp32 (matrices, out, in) weights.

        `prior_tokens` more tokens are imagined, whose inputs are uncorrelated and of one size.
        """
        self._matrices, self._context, self._prior_tokens = matrices, context, prior_tokens
        count, height, width = matrices.shape
        self._gram = matrices.new_zeros(count, width, width)
        self._drift: Tensor | None = None
        # Only the weight times the drift is needed. For a wide layer it is less work to sum that.
        self._projects = 2 * height < width
        self._tokens = [0] * count

    def add(self, x: Tensor, f: Tensor | None = None, weights: Tensor | None = None, matrix: int = 0) -> None:
        """Add (tokens, in) inputs of one matrix. `weights` say how much an error counts at each token."""
        context = self._context
        weights = torch.ones(len(x), device=x.device) if weights is None else weights.to(x.device)
        x = x.to(context.dtype).contiguous()
        context.solver.add_products(self._gram[matrix], None, x, weights)
        self._tokens[matrix] += len(x)
        if f is None:
            return
        if self._drift is None:
            self._drift = self._gram.new_zeros((self._matrices if self._projects else self._gram).shape)
        gaps = (f - x).to(context.dtype)
        if self._projects:
            gaps = context.matmul(gaps, self._matrices[matrix].to(context.dtype).T)
        context.solver.add_products(self._drift[matrix], gaps.contiguous(), x, weights)

    def solve(self) -> tuple[Tensor, Factor]:
        """Return the weights that best give the float outputs from x, and the Gram matrices' factor.

        The (in, in) sums are the peak of a run's memory, so they are freed, and at most two are ever alive.
        """
        pull, self._drift, context = self._drift, None, self._context
        if pull is not None and not self._projects:
            pull = self._matrices @ pull
        gram = vars(self).pop("_gram").to(context.factorizing_device)
        tokens = gram.new_tensor(self._tokens).clamp_(min=1).unsqueeze(1)
        damping, shrinkage = (
            DAMPING + self._prior_tokens / tokens,
            SHRINKAGE * (gram.shape[1] / tokens).sqrt(),
        )
        factor = Factor.of(gram, damping, shrinkage, context.device)
        del gram
        if pull is None:
            return self._matrices, factor
        return factor.solve(pull).mul_(DRIFT_SHARE).add_(self._matrices), factor


def sampling_step(tokens: int, width: int) -> int:
    """Return how far apart the batches may be that are read only to compare candidates."""
    return max(1, tokens // max(SAMPLED_TOKENS, 2 * width))


def input_importance(inputs: Iterable[Tensor], weights: Sequence[Tensor], context: DeviceContext) -> Tensor:
    """Return what a squared rounding error costs at each input, for a token of the mean weight."""
    statistics = None
    for x, own in zip(inputs, weights, strict=True):
        statistics = statistics or LayerStatistics(
            x.new_empty(1, 0, x.shape[1], dtype=torch.float32), context
        )
        statistics.add(x, weights=own)
    assert statistics is not None
    return statistics.solve()[1].importance[0] / float(torch.cat(list(weights)).sum())
