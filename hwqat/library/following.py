"""Kernels that follow a model, which the user's trainer may move to a device or run under autocast."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.backend.discovery import discover
from hwqat.errors import UserError
from hwqat.kernels.choosing import Use
from hwqat.kernels.device import DTYPES, DeviceContext
from hwqat.layers.cache_rounding import cache_roundings
from hwqat.layers.lora import base_layer, merged_weight
from hwqat.layers.weight_quantizer import quantized_weights, quantizer_of
from hwqat.plan_log import PlanLog


class KernelFollower:
    def __init__(self, native: bool, log: PlanLog) -> None:
        self._native = native
        self._log = log
        self._contexts: dict[tuple[torch.device, torch.dtype], DeviceContext] = {}
        self._head_is_due = False

    def __deepcopy__(self, _: object) -> "KernelFollower":
        return self

    def context_for(self, weight: Tensor) -> DeviceContext:
        """Return the context for the weight's device, and the dtype that it would be multiplied in now."""
        device = weight.device
        dtype = (
            torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else weight.dtype
        )
        if (device, dtype) not in self._contexts:
            self._contexts[device, dtype] = self._open(device, dtype)
        return self._contexts[device, dtype]

    def follow(self, model: nn.Module, use: Use) -> None:
        for module in dict.fromkeys(owner for owner, _, _ in quantized_weights(model)):
            module.register_forward_pre_hook(partial(self._before_pass, use=use), prepend=True)
        for attention in cache_roundings(model):
            attention.register_forward_pre_hook(self._before_attention, prepend=True)

    def bind(self, module: nn.Module, use: Use) -> None:
        """Give the module the kernels for the device, the dtype and the shape that it has now."""
        quantizer = quantizer_of(module)
        assert quantizer is not None
        for name, old in quantizer.by_weight.items():
            weight = getattr(module, name)
            layout = replace(old.layout, shape=weight.shape)
            choose = self.context_for(weight).kernels.for_layer
            quantizer.by_weight[name] = choose(old.grid.scheme, layout, use)
            if layout != old.layout and (params := quantizer.params(name)):  # a resized embedding
                quantizer.add_params(name, weight.device)
                set_params_by_range(module)
                kept = slice(min(len(weight), len(params.steps)))
                quantizer.set_params(name, params.rows(kept), kept)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_pass(self, module: nn.Module, _: Any, use: Use) -> None:
        self.bind(module, use)
        if isinstance(module, nn.Embedding | nn.Linear) and torch.is_grad_enabled():
            was_due, self._head_is_due = self._head_is_due, isinstance(module, nn.Embedding)
            if was_due and self._head_is_due:
                self._log.note(
                    "The loss does not call the model's head, as in TRL's trainers, so it sees the head "
                    "unrounded. The head is rounded when the model is saved."
                )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_attention(self, attention: Any, _: Any) -> None:
        attention.cache_rounding.use(self.context_for(next(attention.parameters())).kernels)

    def _open(self, device: torch.device, dtype: torch.dtype) -> DeviceContext:
        usable = [one.backend for one in discover() if one.backend and one.status == "available"]
        fitting = [backend for backend in usable if backend.info.device_type == device.type]
        if not fitting:
            raise UserError(
                f"No usable backend has the device {device}. `hwqat backends list` gives the reasons."
            )
        best = max(fitting, key=lambda backend: backend.info.priority)
        backend = type(best)(best.plugin, device.index or 0)
        name = next((name for name, known in DTYPES.items() if known == dtype), None)
        if name is None:
            remedy = "Load the model in fp32, and train with bf16 or without autocast."
            raise UserError(f"Quantized layers compute in fp32 or bf16, not in {dtype}. {remedy}")
        return DeviceContext.open(backend, self._log, name, self._native)


def set_params_by_range(module: nn.Module) -> None:
    """Set the scales that the module holds as plain rounding would, which serves until it is calibrated."""
    for owner, name, quantizer in quantized_weights(base_layer(module)):
        if quantizer.params(name):
            kernels = quantizer.by_weight[name]
            weight = merged_weight(module) if name == "weight" else getattr(owner, name)
            quantizer.set_params(name, kernels.grid.params_by_range(kernels.layout.to_rows(weight)))
