"""Random gradients at the logits, whose covariance is the Fisher matrix of the predictions."""

import torch
from torch import Tensor

SURELY_SAMPLED = 0.005  # the norm of a word's probabilities over all tokens


def sample_vocabulary(logits: Tensor, noise: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return some columns of (tokens, vocabulary) logits, and the chance that each had of being taken.

    Most words are unlikely at every token. A few of them can stand for the rest, with their probabilities
    divided by their chances, as in a sampled softmax.
    """
    chances = logits.softmax(-1).square_().sum(0).sqrt_().div_(SURELY_SAMPLED).clamp_(max=1)
    left_out = torch.rand(len(chances), generator=noise).to(chances.device) >= chances  # NaN stays in
    words = (~left_out).nonzero()[:, 0]
    return words, chances[words]


def fisher_draw(logits: Tensor, noise: torch.Generator) -> Tensor:
    """Return for each token a random vector whose covariance is diag(p) - p @ p.T, with p the softmax.

    The gradient for a label drawn from p has that covariance too, but it is tiny at most tokens and large at
    a few. Random signs give each token close to its due weight.
    """
    roots, (count, width) = logits.softmax(-1).sqrt_(), logits.shape
    signs = torch.empty(2 * width).bernoulli_(0.5, generator=noise).mul_(2).sub_(1).to(roots.device)
    starts = torch.randint(width, (count,), generator=noise).tolist()
    # A window for each token. Some devices would copy an unfolded view whole: the vocabulary squared.
    drawn = torch.stack([signs[start : start + width] for start in starts]).mul_(roots)
    return drawn.addcmul_(roots.square_(), drawn.sum(-1, keepdim=True), value=-1)
