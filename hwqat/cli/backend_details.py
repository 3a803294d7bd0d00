"""A backend's answers to the hooks, in words, for `hwqat backends show`."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from hwqat.backend.facade import HOOKS, Backend
from hwqat.backend.fused import OPTIMIZERS
from hwqat.grids.schemes import GRIDS, make_scheme
from hwqat.kernels.device import DTYPES
from hwqat.kernels.layer_trial import LAYER_KERNELS

WIDTH = 4096  # of the layer that kernels are asked for


def hook_answers(backend: Backend) -> Iterator[tuple[str, str]]:
    def by_dtype(answer: Callable[[Any], str]) -> str:
        return "\n".join(f"{name}: {answer(DTYPES[name])}" for name in backend.capabilities.dtypes)

    def fused(dtype: Any) -> str:
        return ", ".join(name for name in OPTIMIZERS if backend.fused_optimizer(name, dtype)) or "none"

    def dist() -> str:
        plain, offloaded = backend.dist_backend(False), backend.dist_backend(True)
        return f"{plain}; with CPU offload {offloaded}" if plain else "one device only"

    always: dict[str, Callable[[], str]] = {
        "hwqat_backend_info": lambda: _fields(backend.info),
        "hwqat_probe": lambda: "\n".join(backend.probe.devices) or "no device",
    }
    with_device: dict[str, Callable[[], str]] = {
        "hwqat_capabilities": lambda: _fields(backend.capabilities),
        "hwqat_memory_stats": lambda: _fields(backend.raw_memory_stats()) or "nothing reported",
        "hwqat_fused_optimizer": lambda: by_dtype(fused),
        "hwqat_dist_backend": dist,
        "hwqat_quant_kernels": lambda: "\n".join(_kernels(backend)),
        "hwqat_model_kernels": lambda: by_dtype(
            lambda one: getattr(backend.model_kernels(one), "name", "none")
        ),
        "hwqat_matmul": lambda: by_dtype(lambda dtype: "its own" if backend.matmul(dtype) else "torch.mm"),
        "hwqat_int16_matmul": lambda: "its own" if backend.int16_matmul() else "none",
        "hwqat_solver_kernels": lambda: getattr(backend.solver_kernels(), "name", "reference"),
        "hwqat_profiler_activities": lambda: ", ".join(map(_name, backend.profiler_activities())),
        "hwqat_profiler": lambda: _name(backend.profiler()),
        "hwqat_rng_state": lambda: f"{backend.rng_state().nbytes} bytes",
    }
    for hook in HOOKS:
        if hook in with_device and not backend.probe.devices:
            yield hook, "needs a device"
            continue
        try:
            answer = (always | with_device).get(hook, lambda: "an action")()
        except Exception as error:
            answer = f"raises {type(error).__name__}: {error}"
        yield hook, answer


def _kernels(backend: Backend) -> Iterator[str]:
    yield f"for a {WIDTH} by {WIDTH} layer"
    for scheme in map(make_scheme, GRIDS):
        for dtype in backend.capabilities.dtypes:
            offer = backend.quant_kernels(scheme, WIDTH, WIDTH, DTYPES[dtype])
            native = offer and any(getattr(offer, kernel) for kernel in LAYER_KERNELS)
            yield f"{scheme.name} {dtype}: {offer.name if offer and native else 'reference'}"


def _fields(answer: Any) -> str:
    return "\n".join(
        f"{name}: {', '.join(value) if isinstance(value, tuple) else value}"
        for name, value in asdict(answer).items()
        if value not in (None, "")
    )


def _name(thing: object) -> str:
    return str(getattr(thing, "__name__", None) or getattr(thing, "name", thing))
