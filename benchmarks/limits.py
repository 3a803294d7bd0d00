"""Sides that find what the device can do at best: its matmul rate and its memory bandwidth."""

from collections.abc import Callable

from hwqat.backend.discovery import select

SIZE, PRODUCTS = 2048, 4
MATMUL_FLOP = PRODUCTS * 2 * SIZE**3
READ_BYTES = 1 << 30  # far more than any cache


def multiplying(dtype: str, device: str) -> Callable[[int], object]:
    """Large square matrices, by the backend's fastest float matmul."""
    backend = select(device)
    import torch

    from hwqat.kernels.device import DeviceContext
    from hwqat.plan_log import PlanLog

    backend.activate()
    context = DeviceContext.open(backend, PlanLog(), dtype)
    a, b = torch.randn(2, SIZE, SIZE).to(context.device, context.dtype)
    return lambda _: [context.matmul(a, b) for _ in range(PRODUCTS)]


def reading(device: str) -> Callable[[int], object]:
    backend = select(device)
    import torch

    values = torch.ones(READ_BYTES // 4, device=backend.device)
    return lambda _: values.sum()
