"""The sums over a layer's inputs that smoothing, the size budget and the solver read."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hwqat.calibration.damping import STRENGTH, damping
from hwqat.calibration.factor import Factor
from hwqat.kernels.device import DeviceContext

DRIFT_SHARE = 0.75  # undoing all of the earlier layers' error would fit the sample
SAMPLED_TOKENS = 4096
COMPARED_ROWS = 64


class LayerStatistics:
    """Weighted sums over the tokens that a matrix sees in the quantized model, x, and in the float one, f.

    They are the Gram matrix `x.T @ x` and the drift `(f - x).T @ x`, for each of a batch of matrices.
    """

    def __init__(
        self, matrices: Tensor, context: DeviceContext, prior_tokens: int = 0, strength: float = STRENGTH
    ) -> None:
        """Start at zero, for fp32 (matrices, out, in) weights. The last two are as for `damping`."""
        self._matrices, self._context, self._prior_tokens = matrices, context, prior_tokens
        self._strength = strength
        count, height, width = matrices.shape
        self._gram = matrices.new_zeros(count, width, width)
        self._drift: Tensor | None = None
        self._noise: Tensor | None = None
        """Some rows of the drift, with half of the tokens subtracted. What the halves agree on cancels."""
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
        gaps = self._projected(f - x, matrix) if self._projects else (f - x).to(context.dtype)
        context.solver.add_products(self._drift[matrix], gaps.contiguous(), x, weights)

    def add_with_gaps(self, x: Tensor, f: Tensor, gaps: Tensor, weights: Tensor) -> None:
        """Add inputs of the only matrix, which should give its float outputs plus the (tokens, out) `gaps`.

        Much of what those gaps hold may not follow from x, so `solve` fits only the share that does.
        """
        context, weights = self._context, weights.to(x.device)
        self.add(x := x.to(context.dtype).contiguous(), None, weights)
        gaps = self._projected(f - x, 0).add_(gaps)
        some = gaps[:, :: max(1, gaps.shape[1] // COMPARED_ROWS)].clone(memory_format=torch.contiguous_format)
        some[len(some) // 2 :].neg_()
        if self._drift is None or self._noise is None:
            self._drift, self._noise = (
                self._gram.new_zeros(1, one.shape[1], x.shape[1]) for one in (gaps, some)
            )
            self._projects = True
        context.solver.add_products(self._drift[0], gaps, x, weights)
        context.solver.add_products(self._noise[0], some, x, weights)

    def _projected(self, gaps: Tensor, matrix: int) -> Tensor:
        """Return what gaps in the inputs do to the outputs. int8 is enough, as it errs by a share of them."""
        dtype = self._context.dtype
        return self._context.kernels.int8_matmul(gaps.to(dtype), self._matrices[matrix].to(dtype).T)

    def solve(self, together: int = 1) -> tuple[Tensor, Factor]:
        """Return the weights that best give the float outputs from x, and the Gram matrices' factor.

        `together` is the grid's `rounded_together`.

        The (in, in) sums are the peak of a run's memory, so they are freed, and at most two are ever alive.
        """
        pull, self._drift, context = self._drift, None, self._context
        if pull is not None and not self._projects:
            pull = self._matrices @ pull
        gram = vars(self).pop("_gram").to(context.factorizing_device).tril_()
        tokens = gram.new_tensor(self._tokens).clamp_(min=1).unsqueeze(1)
        factor = Factor.of(
            gram, damping(gram, tokens, self._strength, self._prior_tokens), context.device, together
        )
        del gram
        if pull is None:
            return self._matrices, factor
        change = factor.solve(pull)
        share = DRIFT_SHARE if self._noise is None else _signal_share(pull, change, self._noise, factor)
        return change.mul_(share).add_(self._matrices), factor


def _signal_share(pull: Tensor, change: Tensor, noise: Tensor, factor: Factor) -> Tensor:
    """Return the share of what a least-squares `change` explains that is more than the sample's noise."""
    rows = slice(None, None, max(1, pull.shape[1] // COMPARED_ROWS))
    explained, by_chance = (pull[:, rows] * change[:, rows]).sum(2), (noise * factor.solve(noise)).sum(2)
    return 1 - (by_chance / explained.clamp(min=1e-30)).clamp_(max=2).mean().clamp_(max=1)


def sampling_step(tokens: int, width: int) -> int:
    """Return how far apart the batches may be that are read only to compare candidates."""
    return max(1, tokens // max(SAMPLED_TOKENS, 2 * width))


def input_importance(
    inputs: Iterable[Tensor], weights: Sequence[Tensor], context: DeviceContext, strength: float = STRENGTH
) -> Tensor:
    """Return what a squared rounding error costs at each input, for a token of the mean weight."""
    statistics = None
    for x, own in zip(inputs, weights, strict=True):
        statistics = statistics or LayerStatistics(
            x.new_empty(1, 0, x.shape[1], dtype=torch.float32), context, strength=strength
        )
        statistics.add(x, weights=own)
    assert statistics is not None
    return statistics.solve()[1].importance[0] / float(torch.cat(list(weights)).sum())
