"""Which products are worth computing in int8."""

from torch import Tensor

from hwqat.backend.hook_results import Matmul

LEAST_INT8_SIDE = 128  # smaller products gain nothing, and have too few terms for their errors to cancel


def int8_pays(a: Tensor, b: Tensor) -> bool:
    return min(a.shape + b.shape) >= LEAST_INT8_SIDE


def int8_matmul(kernel: Matmul, exact: Matmul, a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` by the int8 `kernel`, or by `exact` if it is small."""
    return (kernel if int8_pays(a, b) else exact)(a, b)
