"""Dropping the kernels of an offer that fail their trial."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from hwqat.backend.hook_results import ModelKernels, QuantKernels
from hwqat.kernels.device import Plan

Offer = TypeVar("Offer", QuantKernels, ModelKernels)

DIFFERS = "its values differ from the reference's"
MISSHAPEN = "its result has the wrong shape, dtype or device"
OVERWRITES = "it changes its input"


class Mismatch(Exception):
    pass


def fault_of(trial: Callable[[], None]) -> str | None:
    """What went wrong, if anything."""
    try:
        trial()
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:
        return f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    return None


def vetted(
    offer: Offer, kernels: Iterable[str], fault: Callable[[Offer, str], str | None], plan: Plan
) -> Offer:
    """`offer` without those of its `kernels` that have a `fault`. The plan says which."""
    offered = [kernel for kernel in kernels if getattr(offer, kernel)]
    faults = {kernel: found for kernel in offered if (found := fault(offer, kernel))}
    if not faults:
        return offer
    for kernel, found in faults.items():
        plan.note(f"{kernel} of {offer.name} failed its self-check ({found}); the reference runs instead.")
    dropped: dict[str, Any] = dict.fromkeys(faults)
    name = "reference" if len(faults) == len(offered) else f"{offer.name} (in part)"
    return replace(offer, name=name, **dropped)
