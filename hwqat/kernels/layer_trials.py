"""Holding a backend's kernels against the reference before they are trusted.

The reference runs on the host, so that a fault in the device's own operators cannot hide on both sides.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hwqat.backend.hook_results import QuantKernels, TensorFunction
from hwqat.grids import reference
from hwqat.grids.reference import QuantizedActivations, QuantizedWeight
from hwqat.grids.schemes import Scheme
from hwqat.kernels import int8_gradients
from hwqat.kernels.device import Plan
from hwqat.kernels.self_check import DIFFERS, MISSHAPEN, OVERWRITES, Mismatch, fault_of, vetted

FOR_INFERENCE = ("fake_quantize_activations", "packed_linear")
FOR_TRAINING = (
    *("fake_quantize_weight", "fake_quantize_on_grid", *FOR_INFERENCE),
    *("quantize_weight", "quantize_on_grid", "quantize_activations", "dequantize"),
    *("integer_product", "input_gradient", "weight_gradient", "scale_gradient"),
)
FOR_INT8_BACKWARD = ("int8_input_gradient", "int8_weight_gradient")
KERNELS = (*FOR_TRAINING, *FOR_INT8_BACKWARD)
ROWS = 19  # no multiple of any tile, and more than the 16 at which matmuls change their method
MOST_OUTPUTS = 256  # and a remainder, for the matmuls of training, so that a large layer's trial is quick

Codes = QuantizedWeight | QuantizedActivations
_FAULTS: WeakKeyDictionary[Plan, dict[tuple["Trial", str], str | None]] = WeakKeyDictionary()


def self_check(
    offer: QuantKernels, scheme: Scheme, out_features: int, in_features: int, plan: Plan
) -> QuantKernels:
    """`offer` without the kernels that raise or differ from the reference. A run tries each only once."""
    trial, faults = (
        Trial(scheme, out_features, in_features, plan.dtype, plan.device),
        _FAULTS.setdefault(plan, {}),
    )

    def fault(offer: QuantKernels, kernel: str) -> str | None:
        if (trial, kernel) not in faults:
            faults[trial, kernel] = trial.fault(offer, kernel)
        return faults[trial, kernel]

    return vetted(offer, KERNELS, fault, plan)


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
        return fault_of(partial(getattr(self, f"_try_{kernel}"), getattr(offer, kernel)))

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

    def _weight(self, outputs: int) -> tuple[QuantizedWeight, Tensor]:
        """A few distinct rows, and which of them each output has."""
        picks = torch.randint(self.rows, (outputs,), generator=torch.Generator().manual_seed(0))
        return reference.quantize_weight(self._sample(0), self.scheme), picks

    def _small_weight(self) -> QuantizedWeight:
        """With scales of either sign."""
        few, picks = self._weight(min(self.out_features, MOST_OUTPUTS + self.out_features % 64))
        weight = few.rows(picks)
        if self.scheme.scales in ("range", "ggml"):
            weight.scales.view(-1)[::3] *= -1
        return weight

    def _tokens(self) -> QuantizedActivations:
        return reference.quantize_activations(self._sample(1), self.scheme)

    def _grid(self) -> tuple[Tensor, Tensor]:
        """Steps and scales as calibration leaves them: of either sign, clipping some weights, and apart."""
        spans = reference.quantize_weight(self._sample(0), self.scheme).scales.float()
        shrink, sign, drift = torch.rand(3, *spans.shape, generator=torch.Generator().manual_seed(2))
        signed = spans * (0.6 + shrink / 2) * torch.where(sign < 0.5, -1, 1)
        scales = signed * (0.9 + drift / 5)
        return reference.storable_scales(signed, self.scheme), reference.storable_scales(scales, self.scheme)

    def _run(self, kernel: Callable[..., Any], *inputs: Tensor | Codes) -> Any:
        """On copies of the inputs, which it must leave alone."""
        given = [_mapped(x, lambda part: part.to(self.device, copy=True)) for x in inputs]
        result = kernel(*given)
        for copy, x in zip(given, inputs, strict=True):
            if not all(torch.equal(a.cpu(), b) for a, b in zip(_parts(copy), _parts(x), strict=True)):
                raise Mismatch(OVERWRITES)
        return result

    def _fetched(self, y: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (y.shape, y.dtype, y.device.type) != (shape, dtype, self.device.type):
            raise Mismatch(MISSHAPEN)
        return y.cpu().float()

    def _try_rounding(
        self, kernel: Callable[..., Any], definition: Callable[..., Any], *grid: Tensor
    ) -> None:
        for input_dtype in dict.fromkeys((torch.float32, self.dtype)):
            x = self._sample(0).to(input_dtype)
            self._compare_values(self._run(kernel, x, *grid), definition(x, *grid))

    def _compare_values(self, result: Tensor | Codes, expected: Tensor | Codes) -> None:
        """Codes must be equal."""
        tolerance = self._tolerance if isinstance(expected, Tensor) else 0
        for found, wanted in zip(_parts(result), _parts(expected), strict=True):
            if not torch.allclose(
                self._fetched(found, wanted.shape, wanted.dtype), wanted.float(), tolerance, 0
            ):
                raise Mismatch(DIFFERS)

    def _compare_sums(self, y: Tensor, expected: Tensor, terms: Tensor, dtype: torch.dtype) -> None:
        """A sum may cancel to nothing, so its error is also measured against the size of its `terms`."""
        error = (self._fetched(y, expected.shape, dtype) - expected).abs()
        if not (error <= self._tolerance * (expected.abs() + 2 * terms)).all():
            raise Mismatch(DIFFERS)

    def _try_fake_quantize_weight(self, kernel: TensorFunction) -> None:
        self._try_rounding(kernel, lambda x: reference.fake_quantize_weight(x, self.scheme, self.dtype))

    def _try_fake_quantize_activations(self, kernel: TensorFunction) -> None:
        self._try_rounding(kernel, lambda x: reference.fake_quantize_activations(x, self.scheme, self.dtype))

    def _try_fake_quantize_on_grid(self, kernel: Callable[..., Tensor]) -> None:
        if self.scheme.symmetric:  # it has no place for zero points, and so is not called otherwise
            definition = partial(reference.fake_quantize_on_grid, scheme=self.scheme, dtype=self.dtype)
            self._try_rounding(kernel, definition, *self._grid())

    def _try_quantize_weight(self, kernel: Callable[..., Codes]) -> None:
        self._try_rounding(kernel, partial(reference.quantize_weight, scheme=self.scheme))

    def _try_quantize_activations(self, kernel: Callable[..., Codes]) -> None:
        self._try_rounding(kernel, partial(reference.quantize_activations, scheme=self.scheme))

    def _try_quantize_on_grid(self, kernel: Callable[..., Codes]) -> None:
        if self.scheme.symmetric:
            self._try_rounding(
                kernel, lambda x, *grid: reference.quantize_on_grid(x, self.scheme, *grid), *self._grid()
            )

    def _try_dequantize(self, kernel: Callable[..., Tensor]) -> None:
        weight = self._weight(1)[0]
        for coded in (weight, self._tokens()) if self.scheme.activations else (weight,):
            self._compare_values(self._run(kernel, coded), coded.dequantize(self.dtype))

    def _try_scale_gradient(self, kernel: Callable[..., Tensor]) -> None:
        weight = self._weight(1)[0]
        for dtype in dict.fromkeys((torch.float32, self.dtype)):
            grad = self._sample(1).to(dtype)
            terms = (
                grad.float().view(*weight.scales.shape, -1).norm(dim=-1) * weight.codes.float().abs().max()
            )
            expected = reference.scale_gradient(grad, weight)
            self._compare_sums(self._run(kernel, grad, weight), expected, terms, torch.float32)

    def _try_packed_linear(self, pack: Callable[[QuantizedWeight], TensorFunction]) -> None:
        # The layer has its real shape, on which vendors' limits depend.
        few, picks = self._weight(self.out_features)
        layer, tokens = pack(few.rows(picks).to(self.device)), self._sample(1).to(self.dtype)
        for x in (tokens, tokens[:1]):
            rounded = reference.fake_quantize_activations(x, self.scheme, torch.float32)
            expected, terms = _product(rounded, few.dequantize(torch.float32).T)
            self._compare_sums(self._run(layer, x), expected[:, picks], terms[:, picks], self.dtype)

    def _try_integer_product(self, kernel: Callable[..., Tensor]) -> None:
        x, weight = self._tokens(), self._small_weight()
        expected, terms = _product(x.dequantize(torch.float32), weight.dequantize(torch.float32).T)
        self._compare_sums(self._run(kernel, x, weight), expected, terms, self.dtype)

    def _gradient(self, outputs: int, random_numbers: int) -> tuple[Tensor, Tensor]:
        """With a token and an output that get none, and the noise."""
        generator = torch.Generator().manual_seed(3)
        grad = torch.randn(self.rows, outputs, generator=generator) * torch.logspace(
            -6, -2, self.rows
        ).unsqueeze(1)
        grad[1:2], grad[:, 1:2] = 0, 0
        return grad.to(self.dtype), torch.rand(random_numbers, generator=generator)

    def _try_input_gradient(self, kernel: Callable[..., Tensor]) -> None:
        weight = self._small_weight()
        grad = self._gradient(len(weight.codes), 0)[0]
        expected, terms = _product(grad, weight.dequantize(torch.float32))
        self._compare_sums(self._run(kernel, grad, weight), expected, terms, self.dtype)

    def _try_weight_gradient(self, kernel: Callable[..., Tensor]) -> None:
        x, grad = self._tokens(), self._gradient(len(self._small_weight().codes), 0)[0]
        expected, terms = _product(grad.T, x.dequantize(torch.float32))
        self._compare_sums(self._run(kernel, grad, x), expected, terms, torch.float32)

    def _try_int8_input_gradient(self, kernel: Callable[..., Tensor]) -> None:
        weight = self._small_weight()
        grad, noise = self._gradient(len(weight.codes), self.rows + 2 * len(weight.codes) + self.in_features)
        expected = int8_gradients.int8_input_gradient(grad.float(), weight, noise, self.scheme)
        self._compare_sums(
            self._run(kernel, grad, weight, noise), expected, expected.abs().amax(1, True), self.dtype
        )

    def _try_int8_weight_gradient(self, kernel: Callable[..., Tensor]) -> None:
        x, outputs = self._tokens(), len(self._small_weight().codes)
        grad, noise = self._gradient(outputs, self.rows + outputs)
        expected = int8_gradients.int8_weight_gradient(grad, x, noise)
        self._compare_sums(
            self._run(kernel, grad, x, noise), expected, expected.abs().amax(1, True), torch.float32
        )


def _product(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """`a @ b`, and the root sum of squares of each sum's terms."""
    a, b = a.double(), b.double()
    return a @ b, (a.square() @ b.square()).sqrt()


def _parts(x: Tensor | Codes) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else [part for part in vars(x).values() if part is not None]


def _mapped(x: Tensor | Codes, function: TensorFunction) -> Tensor | Codes:
    return function(x) if isinstance(x, Tensor) else type(x)(*map(function, _parts(x)))
