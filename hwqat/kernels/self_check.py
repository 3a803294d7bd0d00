"""The self-check: a backend's kernel is used only once it has given the reference's result.

The reference runs on the host, so that a fault in the device's own operators cannot hide on both sides.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from hwqat.plan_log import PlanLog

Kernels = TypeVar("Kernels", bound=Any)  # a dataclass with a `name`, and a field for each kernel
UNCHECKED = "it takes none of the trial's inputs"


class Mismatch(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    """Sizes to try kernels at. A subclass has a method `_try_NAME` for the kernel of each name."""

    dtype: torch.dtype
    device: torch.device

    def fault(self, kernels: object, name: str) -> str | None:
        """Return what is wrong with the kernel of that name, if anything."""
        try:
            with torch.autocast(self.device.type, enabled=False):
                getattr(self, f"_try_{name}")(getattr(kernels, name))
        except Mismatch as mismatch:
            return str(mismatch)
        except Exception as error:
            return f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        return None

    def _expect(self, found: Tensor, expected: Tensor, bound: Tensor, dtype: torch.dtype | None) -> None:
        is_placed = found.device.type == self.device.type
        if found.shape != expected.shape or not is_placed or dtype not in (None, found.dtype):
            raise Mismatch("its result has the wrong shape, dtype or device")
        if not ((found.detach().cpu().float() - expected).abs() <= bound).all():
            raise Mismatch("its values differ from the reference's")

    def _expect_unchanged(self, given: Iterable[Tensor], originals: Iterable[Tensor]) -> None:
        if not all(torch.equal(x.cpu(), original) for x, original in zip(given, originals, strict=True)):
            raise Mismatch("it changes its input")


Faults = dict[tuple[Trial, str], str | None]


def passing(kernels: Kernels, names: Iterable[str], trial: Trial, known: Faults, log: PlanLog) -> Kernels:
    """Return `kernels` without those of the `names` that raise or differ. `known` spares a second trial."""
    offered, label = [name for name in names if getattr(kernels, name)], kernels.name
    failed: dict[str, Any] = {}
    for name in offered:
        if (trial, name) not in known:
            known[trial, name] = trial.fault(kernels, name)
        if fault := known[trial, name]:
            failed[name] = None
            log.note(f"{name} of {label} failed its self-check ({fault}); the reference runs instead.")
    label = "reference" if len(failed) == len(offered) else f"{label} (in part)"
    return replace(kernels, name=label, **failed) if failed else kernels
