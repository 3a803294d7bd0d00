"""The trials of a backend's `QuantKernels`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hwqat.backend.hook_results import TensorFunction
from hwqat.grids.activations import fake_quantize_activations, fake_quantize_blocks, quantize_activations
from hwqat.grids.grid import Grid
from hwqat.grids.input_groups import fake_quantize_groups
from hwqat.grids.tensors import QuantizedActivations, QuantizedWeight, QuantParams, Tensors
from hwqat.kernels import int8_gradients
from hwqat.kernels.self_check import UNCHECKED, Mismatch, Trial

FOR_INFERENCE = (
    "packed_linear",
    "quantize_activations",
    "dequantize",
    "fake_quantize_blocks",
    "fake_quantize_groups",
)
FOR_TRAINING = (
    *(*FOR_INFERENCE, "quantize_weight", "quantize_on_grid", "quantize_with_offsets"),
    *("integer_product", "input_gradient", "weight_gradient", "scale_gradient"),
    *("storable_scales", "storable_offsets", "rounded_gradient"),
)
LAYER_KERNELS = (*FOR_TRAINING, "int8_input_gradient", "int8_weight_gradient")
ROWS = 19  # no multiple of any tile, and more than the 16 at which matmuls change their method
MOST_OUTPUTS = 256  # and a remainder, for the matmuls of training, so that a large layer's trial is quick


@dataclass(frozen=True)
class LayerTrial(Trial):
    grid: Grid
    out_features: int
    in_features: int
    rows: int = ROWS

    @property
    def _tolerance(self) -> float:
        return max(1e-5, torch.finfo(self.dtype).eps)

    def _sample(self, seed: int) -> Tensor:
        """Return (rows, in) values of very different sizes, ending in rows of one sign and of zeros."""
        x = torch.randn(self.rows, self.in_features, generator=torch.Generator().manual_seed(seed))
        x *= torch.logspace(2, -3, self.rows).unsqueeze(1)
        if self.rows > 3:
            x[-3], x[-2], x[-1] = x[-3].abs(), -x[-2].abs(), 0
        return x

    def _weight(self, outputs: int) -> tuple[QuantizedWeight, Tensor]:
        """Return a few distinct quantized rows, and which of them each output has."""
        picks = torch.randint(self.rows, (outputs,), generator=torch.Generator().manual_seed(0))
        return self.grid.encode(self._sample(0)), picks

    def _small_weight(self) -> QuantizedWeight:
        """Return a quantized weight with few outputs, and with scales of either sign."""
        few, picks = self._weight(min(self.out_features, MOST_OUTPUTS + self.out_features % 64))
        weight = few.rows(picks)
        if self.grid.learns_scales:
            weight.scales.view(-1)[::3] *= -1
        return weight

    def _tokens(self) -> QuantizedActivations:
        return quantize_activations(self._sample(1), self.grid.scheme)

    def _run(self, kernel: Callable[..., Any], *inputs: Tensor | Tensors) -> Any:
        """Run a kernel on copies of the inputs, which it must leave alone."""

        def copy(x: Tensor) -> Tensor:
            return x.to(self.device, copy=True)

        given = [copy(x) if isinstance(x, Tensor) else x.map(copy) for x in inputs]
        with torch.no_grad():
            result = kernel(*given)
        self._expect_unchanged(_parts(*given), _parts(*inputs))
        return result

    def _compare_values(self, result: Tensor | Tensors, expected: Tensor | Tensors) -> None:
        """Compare a result with the expected one. Codes must be equal."""
        tolerance = self._tolerance if isinstance(expected, Tensor) else 0
        for found, wanted in zip(_parts(result), _parts(expected), strict=True):
            self._expect(found, wanted.float(), tolerance * wanted.float().abs(), wanted.dtype)

    def _compare_sums(self, y: Tensor, expected: Tensor, terms: Tensor, dtype: torch.dtype) -> None:
        """Compare sums. One may cancel to nothing, so its error is also held against its `terms`."""
        self._expect(y, expected, self._tolerance * (expected.abs() + 2 * terms), dtype)

    def _try_rounding(
        self, kernel: Callable[..., Any], definition: Callable[[Tensor], Any], *more: Tensor
    ) -> None:
        for input_dtype in dict.fromkeys((torch.float32, self.dtype)):
            x = self._sample(0).to(input_dtype)
            self._compare_values(self._run(kernel, x, *more), definition(x))

    def _try_quantize_on_grid(self, kernel: Callable[..., Tensors]) -> None:
        """Try steps and scales as training leaves them: of either sign, clipping weights, and unequal."""
        spans = self.grid.params_by_range(self._sample(0))
        if spans.zero_points is not None:  # the kernel has no place for those
            raise Mismatch(UNCHECKED)
        shrink, sign, drift = torch.rand(3, *spans.scales.shape, generator=torch.Generator().manual_seed(2))
        signed = spans.scales * (0.6 + shrink / 2) * torch.where(sign < 0.5, -1, 1)
        params = QuantParams(signed, signed * (0.9 + drift / 5)).map(self.grid.storable)
        self._try_rounding(kernel, lambda x: self.grid.encode(x, params), params.steps, params.scales)

    def _try_quantize_weight(self, kernel: Callable[..., Tensors]) -> None:
        self._try_rounding(kernel, self.grid.encode)

    def _try_quantize_activations(self, kernel: Callable[..., Tensors]) -> None:
        self._try_rounding(kernel, lambda x: quantize_activations(x, self.grid.scheme))

    def _try_quantize_with_offsets(self, kernel: Callable[..., Tensor]) -> None:
        params = self.grid.params_by_range(0.8 * self._sample(0))  # so that some weights are clipped
        if params.zero_points is None:
            raise Mismatch(UNCHECKED)
        for input_dtype in dict.fromkeys((torch.float32, self.dtype)):
            expected = self.grid.encode(x := self._sample(0).to(input_dtype), params).codes
            codes = self._run(kernel, x, params.steps, params.zero_points)
            self._expect(codes, expected.float(), torch.zeros(()), expected.dtype)

    def _try_storable_scales(self, kernel: TensorFunction) -> None:
        """Try scales of either sign and of very different sizes, among them zeros and opposites."""
        scales = self.grid.groups(self._sample(0))[..., 0].pow(3)
        scales[0, 1::2] = -scales[0, :-1:2]
        self._expect(self._run(kernel, scales), self.grid.storable(scales), torch.zeros(()), torch.float32)

    def _try_storable_offsets(self, kernel: Callable[..., Tensor]) -> None:
        scales = self.grid.params_by_range(x := self._sample(0)).scales
        zeros = 4 + 4 * torch.randn(scales.shape, generator=torch.Generator().manual_seed(2))
        if (expected := self.grid.encode(x, QuantParams(scales, scales, zeros)).offsets) is None:
            raise Mismatch(UNCHECKED)
        self._expect(self._run(kernel, scales, zeros), expected.float(), torch.zeros(()), torch.float32)

    def _try_fake_quantize_blocks(self, kernel: Callable[..., Tensor]) -> None:
        size = self.grid.block_size
        self._try_rounding(lambda x: kernel(x, size), lambda x: fake_quantize_blocks(x, size, self.dtype))

    def _try_fake_quantize_groups(self, kernel: Callable[..., Tensor]) -> None:
        """Try no stored scale, one that clips the largest groups, and one that loses the smallest."""
        if not self.grid.rounds_input_groups:
            raise Mismatch(UNCHECKED)
        for stored in (None, 64.0, 0.125) if self.grid.stores_input_scale else (None,):
            scale = None if stored is None else torch.tensor([stored])
            there = None if scale is None else scale.to(self.device)
            definition = partial(fake_quantize_groups, scheme=self.grid.scheme, scale=scale, dtype=self.dtype)
            self._try_rounding(partial(lambda scale, x: kernel(x, scale), there), definition)

    def _try_dequantize(self, kernel: Callable[..., Tensor]) -> None:
        weight = self._weight(1)[0]
        for coded in (weight, self._tokens()) if self.grid.rounds_tokens else (weight,):
            self._compare_values(self._run(kernel, coded), coded.dequantize(self.dtype))

    def _try_scale_gradient(self, kernel: Callable[..., Tensor]) -> None:
        x = self._sample(0)
        weight = self.grid.encode(x, self.grid.params_by_range(x))  # a learnt scale is never zero
        for dtype in dict.fromkeys((torch.float32, self.dtype)):
            grad = self._sample(1).to(dtype)
            sizes = grad.float().view(*weight.scales.shape, -1).norm(dim=-1)
            shifts = 0 if weight.offsets is None else (weight.offsets / weight.scales).float().abs()
            terms = sizes * (weight.codes.float().abs().max() + shifts)
            expected = self.grid.scale_gradient(grad, weight)
            self._compare_sums(self._run(kernel, grad, weight), expected, terms, torch.float32)

    def _try_packed_linear(self, pack: Callable[[QuantizedWeight], TensorFunction]) -> None:
        # The layer has its real shape, on which vendors' limits depend.
        few, picks = self._weight(self.out_features)
        layer, tokens = pack(few.rows(picks).to(self.device)), self._sample(1).to(self.dtype)
        for x in (tokens, tokens[:1]):
            rounded = fake_quantize_activations(x, self.grid.scheme, torch.float32)
            expected, terms = exact_product(rounded, few.dequantize(torch.float32).T)
            self._compare_sums(self._run(layer, x), expected[:, picks], terms[:, picks], self.dtype)

    def _try_integer_product(self, kernel: Callable[..., Tensor]) -> None:
        x, weight = self._tokens(), self._small_weight()
        expected, terms = exact_product(x.dequantize(torch.float32), weight.dequantize(torch.float32).T)
        self._compare_sums(self._run(kernel, x, weight), expected, terms, self.dtype)

    def _gradient(self, outputs: int, random_numbers: int) -> tuple[Tensor, Tensor]:
        """Return a gradient, with a token and an output that get none, and the noise."""
        generator = torch.Generator().manual_seed(3)
        grad = torch.randn(self.rows, outputs, generator=generator)
        grad *= torch.logspace(-6, -2, self.rows).unsqueeze(1)
        grad[1:2], grad[:, 1:2] = 0, 0
        return grad.to(self.dtype), torch.rand(random_numbers, generator=generator)

    def _try_input_gradient(self, kernel: Callable[..., Tensor]) -> None:
        weight = self._small_weight()
        grad = self._gradient(len(weight.codes), 0)[0]
        expected, terms = exact_product(grad, weight.dequantize(torch.float32))
        self._compare_sums(self._run(kernel, grad, weight), expected, terms, self.dtype)

    def _try_weight_gradient(self, kernel: Callable[..., Tensor]) -> None:
        x, grad = self._tokens(), self._gradient(len(self._small_weight().codes), 0)[0]
        expected, terms = exact_product(grad.T, x.dequantize(torch.float32))
        self._compare_sums(self._run(kernel, grad, x), expected, terms, torch.float32)

    def _try_rounded_gradient(self, kernel: Callable[..., Tensor]) -> None:
        weight = self._small_weight()
        grad = self._gradient(len(weight.codes), 0)[0]
        cases: list[tuple[Tensor, QuantizedWeight | QuantizedActivations]] = [(grad, weight)]
        if self.grid.rounds_tokens:  # of like sizes, or the bound would hide a fault in the small ones
            cases.append((grad.T, quantize_activations(self._sample(1).cos(), self.grid.scheme)))
        for left, right in cases:
            a, b = left.float(), right.dequantize(torch.float32)
            bound = 0.04 * torch.outer(a.norm(dim=1), b.norm(dim=0)) + 1e-20
            self._expect(self._run(kernel, left, right), a @ b, bound, self.dtype)

    def _try_int8_input_gradient(self, kernel: Callable[..., Tensor]) -> None:
        weight = self._small_weight()
        grad, noise = self._gradient(len(weight.codes), self.rows + 2 * len(weight.codes) + self.in_features)
        expected = int8_gradients.int8_input_gradient(grad.float(), weight, noise, self.grid.scheme)
        found = self._run(kernel, grad, weight, noise)
        self._compare_sums(found, expected, expected.abs().amax(1, True), self.dtype)

    def _try_int8_weight_gradient(self, kernel: Callable[..., Tensor]) -> None:
        x, outputs = self._tokens(), len(self._small_weight().codes)
        grad, noise = self._gradient(outputs, self.rows + outputs)
        expected = int8_gradients.int8_weight_gradient(grad, x, noise)
        found = self._run(kernel, grad, x, noise)
        self._compare_sums(found, expected, expected.abs().amax(1, True), torch.float32)


def exact_product(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return `a @ b` in fp64, and the root sum of squares of each sum's terms."""
    a, b = a.double(), b.double()
    return a @ b, (a.square() @ b.square()).sqrt()


def _parts(*values: Tensor | Tensors) -> list[Tensor]:
    return [part for x in values for part in ([x] if isinstance(x, Tensor) else x.parts().values())]
