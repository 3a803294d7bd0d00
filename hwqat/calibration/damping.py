"""What is added to a Gram matrix's diagonal, so that a layer is not fitted to the accidents of its sample.

Errors are passed on into directions that the sample seems to lack, and other text may well use those. So each
input is given energy of its own, the more the fewer tokens there are for the layer's width.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hwqat.grids.grid import Grid

STRENGTH = 1.3
STRENGTH_BESIDE_FP4 = 2.0  # there much of what is fitted is the noise of rounding the inputs
STRENGTH_OF_ESTIMATES = 0.3  # more would overstate a layer's loss
LEAST = 0.002  # of the mean energy. It covers the rounding of the sums and of their factorization
COMMON_DIRECTIONS, ROUNDS = 16, 4
LEAST_OWN_SHARE = 0.01


def strength_for(grid: Grid) -> float:
    """Return the strength of the damping under which weights are rounded to that grid."""
    return STRENGTH_BESIDE_FP4 if grid.has_fp4_inputs else STRENGTH


def damping(gram: Tensor, tokens: Tensor, strength: float, prior_tokens: int = 0) -> Tensor:
    """Return (matrices, in) energies for lower triangular Gram matrices of (matrices, 1) tokens.

    Each input gets a share of its own energy, and as much of the median input's, since a rare input may not
    have fired in the sample. `prior_tokens` more tokens are imagined, with uncorrelated inputs of one size.
    """
    energies = gram.diagonal(dim1=1, dim2=2)
    own = energies * _own_shares(gram)
    median = own.sort(1).values[:, own.shape[1] // 2, None]
    noise = (gram.shape[1] / tokens).sqrt()
    even = (LEAST + prior_tokens / tokens) * energies.mean(1, keepdim=True)
    return strength * noise * (own + median) + even


def _own_shares(gram: Tensor) -> Tensor:
    """Return the share of each input's energy that lies outside the few strongest directions.

    Any text has those, such as the inputs' mean. They can hold most of the energy, so damping by it would
    drown the rest. They are found by power iteration on the correlations, as a Nyström approximation.
    """
    energies = gram.diagonal(dim1=1, dim2=2).unsqueeze(2)
    scales, width = energies.clamp(min=1e-20).rsqrt(), gram.shape[1]
    identity = torch.eye(min(COMMON_DIRECTIONS, width), device=gram.device)
    basis = identity.repeat(-(-width // len(identity)), 1)[:width]
    for _ in range(ROUNDS):
        x = scales * normalize(basis, dim=-2)
        image = torch.baddbmm(energies * x, gram, x, beta=-1).baddbmm_(gram.mT, x)
        inner = x.mT @ image
        # Sums in int8 are not quite positive definite.
        inner.addcmul_(inner.amax((1, 2), keepdim=True) + 1, identity, value=LEAST)
        root = torch.linalg.cholesky_ex(inner).L
        basis = torch.linalg.solve_triangular(root.mT, scales * image, upper=True, left=False)
    return (1 - basis.square().sum(2)).nan_to_num(1).clamp(min=LEAST_OWN_SHARE)
