"""Asking a backend for its kernels, and keeping those that pass the self-check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import lcm
from typing import Any, Literal, cast

import torch
from torch import Tensor

from hwqat.backend.facade import Backend
from hwqat.backend.hook_results import Matmul, ModelKernels, QuantKernels, TensorFunction
from hwqat.grids.activations import fake_quantize_activations
from hwqat.grids.layout import WeightLayout
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import grid_of
from hwqat.grids.tensors import QuantizedActivations, QuantizedWeight
from hwqat.kernels import int8_gradients
from hwqat.kernels.activation_quantizers import ActivationQuantizer
from hwqat.kernels.int8_matmul import int8_matmul
from hwqat.kernels.layer_kernels import REFERENCE, LayerKernels
from hwqat.kernels.layer_trial import FOR_INFERENCE, FOR_TRAINING, LAYER_KERNELS, LayerTrial
from hwqat.kernels.model_trial import MODEL_KERNELS, ModelTrial
from hwqat.kernels.self_check import Faults, passing
from hwqat.kernels.solver import SOLVER_KERNELS, Solver
from hwqat.kernels.solver_trial import SolverTrial
from hwqat.plan_log import PlanLog

Use = Literal["inference", "training", "int8 training"]
WANTED = {"inference": FOR_INFERENCE, "training": FOR_TRAINING, "int8 training": LAYER_KERNELS}
EXACT_GRADIENTS = "input_gradient", "weight_gradient"


@dataclass(frozen=True)
class KernelChooser:
    """Asks once for each scheme, layer shape and use, and writes the outcome in the plan."""

    backend: Backend
    dtype: torch.dtype
    matmul: Matmul
    native: bool
    log: PlanLog
    is_int16: bool = False
    """Whether `matmul` is the int16 one, which is faster than any kernel for exact gradients."""
    rounds_gradients: bool = False
    """Whether `quant.backward` lets gradients be less exact than the dtype."""
    _chosen: dict[object, LayerKernels] = field(default_factory=dict)
    _decodes: dict[Scheme, bool] = field(default_factory=dict)
    _faults: Faults = field(default_factory=dict)

    @cached_property
    def for_model(self) -> ModelKernels:
        if not (kernels := self.backend.model_kernels(self.dtype) if self.native else None):
            return ModelKernels(name="reference")
        trial = ModelTrial(self.dtype, self.backend.device)
        kernels = passing(kernels, MODEL_KERNELS, trial, self._faults, self.log)
        self.log.decide("model kernels", kernels.name)
        return kernels

    @property
    def is_exact(self) -> bool:
        """Whether even the products that only steer a choice must be exact, as `dtype=fp32` asks."""
        return self.dtype == torch.float32 and not self.is_int16

    @property
    def int8_linear(self) -> Callable[[Tensor], TensorFunction] | None:
        return None if self.is_exact else self.for_model.int8_linear

    @cached_property
    def int8_matmul(self) -> Matmul:
        """The matmul whose large products are in int8, if the backend has a kernel for that."""
        kernel = None if self.is_exact else self.for_model.int8_matmul
        return partial(int8_matmul, kernel, self.matmul) if kernel else self.matmul

    @cached_property
    def gradient_matmul(self) -> Matmul:
        """The matmul for the gradients of quantized layers and of the head's weight."""
        return self.int8_matmul if self.rounds_gradients else self.matmul

    @cached_property
    def solver(self) -> Solver:
        if not (kernels := self.backend.solver_kernels() if self.native else None):
            self.log.decide("solver kernels", "reference")
            return Solver()
        if self.is_exact:
            kernels = replace(kernels, add_products=None)
        trial = SolverTrial(self.dtype, self.backend.device)
        kernels = passing(kernels, SOLVER_KERNELS, trial, self._faults, self.log)
        self.log.decide("solver kernels", kernels.name)
        return Solver.of(kernels)

    def decodes(self, scheme: Scheme) -> bool:
        """Return whether the decoder, which `for_model` tried on floats, is right on packed layers too."""
        grid = grid_of(scheme)

        def plain(weight: QuantizedWeight) -> TensorFunction:
            return lambda x: fake_quantize_activations(x, scheme, x.dtype) @ weight.dequantize(x.dtype).T

        def packer(out_features: int, in_features: int) -> Any:
            offer = self.backend.quant_kernels(scheme, in_features, out_features, self.dtype)
            return (offer and offer.packed_linear) or plain

        if scheme not in self._decodes:
            heads = max(4, lcm(grid.block_size, 64) // 32)  # so that the heads' outputs are whole groups
            trial = ModelTrial(self.dtype, self.backend.device, heads=heads, packing=(grid, packer))
            named = replace(self.for_model, name=f"{self.for_model.name}, on {scheme.name} layers,")
            self._decodes[scheme] = bool(passing(named, ["decoder"], trial, {}, self.log).decoder)
        return self._decodes[scheme]

    def for_layer(
        self,
        scheme: Scheme,
        layout: WeightLayout,
        use: Use = "training",
        activations: ActivationQuantizer | None = None,
    ) -> LayerKernels:
        """Return the checked kernels that the `use` needs. `activations` replaces the scheme's own."""
        key, grid = (scheme, layout, use, activations), grid_of(scheme)
        if key not in self._chosen:
            trial = LayerTrial(self.dtype, self.backend.device, grid, *layout.rows_shape)
            wanted = [name for name in WANTED[use] if name not in self._unused_gradients]
            native = self._checked(trial, wanted) if self.native else REFERENCE
            if use == "int8 training" and scheme.name in int8_gradients.SCHEMES:
                native = self._with_int8_gradients(native, scheme)
            if layout.groups_outputs:  # these multiply along a weight's rows
                products = "integer_product", *EXACT_GRADIENTS, "rounded_gradient", "packed_linear"
                native = replace(native, **dict.fromkeys(products, cast(Any, None)))
            activations = activations or ActivationQuantizer.of(scheme)
            self._chosen[key] = LayerKernels(
                grid, layout, self.dtype, self.matmul, native, activations, self.gradient_matmul
            )
            self.log.decide("kernels", ", ".join(sorted({one.native.name for one in self._chosen.values()})))
        return self._chosen[key]

    @property
    def _unused_gradients(self) -> list[str]:
        unused = [*EXACT_GRADIENTS] if self.is_int16 else []
        return [*unused, "rounded_gradient"] if self.gradient_matmul is self.matmul else unused

    def _checked(self, trial: LayerTrial, wanted: Sequence[str]) -> QuantKernels:
        backend, scheme = self.backend, trial.grid.scheme
        if not (kernels := backend.quant_kernels(scheme, trial.in_features, trial.out_features, self.dtype)):
            self.log.note(f"{backend.name} has no kernels for some {scheme.name} layers; the reference runs.")
            return REFERENCE
        if kernels.note:
            self.log.note(kernels.note)
        if not any(getattr(kernels, name) for name in LAYER_KERNELS):
            if not kernels.note:
                self.log.note(f"{kernels.name} offers no kernel that hwqat calls, so the reference runs.")
            return REFERENCE
        unwanted: dict[str, Any] = {name: None for name in LAYER_KERNELS if name not in wanted}
        return passing(replace(kernels, **unwanted), wanted, trial, self._faults, self.log)

    def _with_int8_gradients(self, native: QuantKernels, scheme: Scheme) -> QuantKernels:
        """Add int8 gradients. Their noise comes from the device's generator, which checkpoints hold."""
        if not (native.int8_input_gradient and native.int8_weight_gradient):
            self.log.note("No kernel here speeds up quant.backward=int8; it is imitated in float, slowly.")
        for_input = native.int8_input_gradient or partial(int8_gradients.int8_input_gradient, scheme=scheme)
        for_weight = native.int8_weight_gradient or int8_gradients.int8_weight_gradient

        def input_gradient(grad: Tensor, weight: QuantizedWeight) -> Tensor:
            noise = torch.rand(sum(grad.shape) + sum(weight.codes.shape), device=grad.device)
            return for_input(grad, weight, noise)

        def weight_gradient(grad: Tensor, x: QuantizedActivations) -> Tensor:
            return for_weight(grad, x, torch.rand(sum(grad.shape), device=grad.device))

        return replace(native, input_gradient=input_gradient, weight_gradient=weight_gradient)
