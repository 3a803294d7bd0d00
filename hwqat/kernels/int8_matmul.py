"""A product of any two matrices, by a backend's `int8_linear`."""

from collections.abc import Callable
from functools import reduce

from torch import Tensor

from hwqat.backend.hook_results import Matmul, TensorFunction

LEAST_INT8_SIDE = 128  # smaller products gain nothing, and have too few terms for their errors to cancel
PACKED_AT_ONCE = 1 << 26  # values, so that no copy is made of a large model's whole head


def int8_matmul(pack: Callable[[Tensor], TensorFunction], exact: Matmul, a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` in int8, or by `exact` if it is small."""
    if min(len(a), *b.shape) < LEAST_INT8_SIDE:
        return exact(a, b)
    depth = max(LEAST_INT8_SIDE, PACKED_AT_ONCE // b.shape[1])
    parts = zip(a.split(depth, 1), b.split(depth), strict=True)
    return reduce(Tensor.add_, (pack(right.T)(left) for left, right in parts))
