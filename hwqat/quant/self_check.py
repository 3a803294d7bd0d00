"""Holding a backend's kernels against the reference before they are trusted.

The reference runs on the host, so that a fault in the device's own operators cannot hide on both sides.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hwqat.backend.answers import QuantKernels, TensorFunction
from hwqat.backend.plan import Plan
from hwqat.quant import reference
from hwqat.quant.reference import QuantizedWeight
from hwqat.quant.schemes import Scheme

KERNELS = ("fake_quantize_weight", "fake_quantize_on_grid", "fake_quantize_activations", "packed_linear")
ROWS = 19  # no multiple of any tile, and more than the 16 at which matmuls change their method


def self_check(
    offer: QuantKernels, scheme: Scheme, out_features: int, in_features: int, plan: Plan
) -> QuantKernels:
    """`offer` without the kernels that raise or differ from the reference."""
    trial = Trial(scheme, out_features, in_features, plan.dtype, plan.device)
    offered = [kernel for kernel in KERNELS if getattr(offer, kernel)]
    faults = {kernel: fault for kernel in offered if (fault := trial.fault(offer, kernel))}
    if not faults:
        return offer
    for kernel, fault in faults.items():
        plan.note(f"{kernel} of {offer.name} failed its self-check ({fault}); the reference runs instead.")
    dropped: dict[str, Any] = dict.fromkeys(faults)
    name = "reference" if len(faults) == len(offered) else f"{offer.name} (in part)"
    return replace(offer, name=name, **dropped)


@dataclass(frozen=True)
class Trial:
    """A layer to try kernels on."""

    scheme: Scheme
    out_features: int
    in_features: int
    dtype: torch.dtype
    device: torch.device
    rows: int = ROWS

    @torch.no_grad()
    def fault(self, offer: QuantKernels, kernel: str) -> str | None:
        """What is wrong with one of the `KERNELS` of `offer`, if anything."""
        try:
            if kernel == "packed_linear":
                self._try_packed(getattr(offer, kernel))
            elif kernel == "fake_quantize_on_grid":
                self._try_on_grid(getattr(offer, kernel))
            else:
                self._try_fake_quantize(getattr(offer, kernel), getattr(reference, kernel))
        except _Mismatch as mismatch:
            return str(mismatch)
        except Exception as error:
            return f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        return None

    @property
    def _tolerance(self) -> float:
        return max(1e-5, torch.finfo(self.dtype).eps)

    def _sample(self, seed: int) -> Tensor:
        """(rows, in) values of very different sizes, ending in rows of one sign and a row of zeros."""
        x = torch.randn(self.rows, self.in_features, generator=torch.Generator().manual_seed(seed))
        x *= torch.logspace(2, -3, self.rows).unsqueeze(1)
        if self.rows > 3:
            x[-3], x[-2], x[-1] = x[-3].abs(), -x[-2].abs(), 0
        return x

    def _run(self, kernel: TensorFunction, x: Tensor, width: int) -> Tensor:
        given = x.to(self.device, copy=True)
        y = kernel(given)
        if (y.shape, y.dtype, y.device) != ((len(x), width), self.dtype, given.device):
            raise _Mismatch("its result has the wrong shape, dtype or device")
        if not torch.equal(given.cpu(), x):
            raise _Mismatch("it changes its input")
        return y.cpu().float()

    def _try_fake_quantize(self, kernel: TensorFunction, definition: Callable[..., Tensor]) -> None:
        for input_dtype in dict.fromkeys((torch.float32, self.dtype)):
            x = self._sample(0).to(input_dtype)
            expected = definition(x, self.scheme, self.dtype).float()
            if not torch.allclose(self._run(kernel, x, self.in_features), expected, self._tolerance, atol=0):
                raise _Mismatch("its values differ from the reference's")

    def _try_on_grid(self, kernel: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        """On a grid as calibration leaves it: of either sign, clipping some weights, and with scales that
        have moved away from the steps."""
        if not self.scheme.symmetric:  # it has no place for zero points, and so is never called
            return
        spans = reference.quantize_weight(self._sample(0), self.scheme).scales.float()
        shrink, sign, drift = torch.rand(3, *spans.shape, generator=torch.Generator().manual_seed(2))
        signed = spans * (0.6 + shrink / 2) * torch.where(sign < 0.5, -1, 1)
        steps, scales = (
            reference.storable_scales(x, self.scheme) for x in (signed, signed * (0.9 + drift / 5))
        )
        self._try_fake_quantize(
            lambda x: kernel(x, steps.to(self.device, copy=True), scales.to(self.device, copy=True)),
            lambda x, scheme, dtype: reference.fake_quantize_on_grid(x, steps, scales, scheme, dtype),
        )

    def _try_packed(self, pack: Callable[[QuantizedWeight], TensorFunction]) -> None:
        # The layer has its real shape, on which vendors' limits depend, but only a few distinct rows.
        few = reference.quantize_weight(self._sample(0), self.scheme)
        picks = torch.randint(self.rows, (self.out_features,), generator=torch.Generator().manual_seed(0))
        layer = pack(few.rows(picks).to(self.device))
        weight, tokens = few.dequantize(torch.float32), self._sample(1).to(self.dtype)
        for x in (tokens, tokens[:1]):
            rounded = reference.fake_quantize_activations(x, self.scheme, torch.float32)
            expected = (rounded.double() @ weight.double().T)[:, picks]
            # A sum may cancel to nothing, so its error is also measured against the size of its terms.
            terms = (rounded.double().square() @ weight.double().square().T).sqrt()[:, picks]
            error = (self._run(layer, x, self.out_features) - expected).abs()
            if not (error <= self._tolerance * (expected.abs() + 2 * terms)).all():
                raise _Mismatch("its values differ from the reference's")


class _Mismatch(Exception):
    pass
