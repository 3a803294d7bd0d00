"""How a run makes a model of a source's weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hwqat.config.schema import Lora
from hwqat.inference.model import frozen_dtype, inference_model, streaming_float_model
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.layers.fixed_codes import fix_codes
from hwqat.layers.fused import use_kernels
from hwqat.layers.streaming import stream_blocks
from hwqat.models.prediction import LanguageModel
from hwqat.models.prepare import QuantPlan, learn_scales, prepare_model
from hwqat.models.structure import ModelStructure
from hwqat.models.weights import Weights
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import Saved, save_model
from hwqat.train.adapters import add_adapters
from hwqat.train.block_options import BlockOptions
from hwqat.train.fsdp import Sharding


@dataclass(frozen=True)
class ModelSetup:
    source: ModelSource
    context: DeviceContext
    dtype: torch.dtype
    """Of the weights."""
    sharding: Sharding | None = None
    lora: Lora | None = None
    quant: QuantPlan | None = None
    dropout: bool = True
    frozen: bool = False
    learn: str = "weights"
    """`quant.learn`"""
    targets: Sequence[str] = ()
    """`train.targets`"""

    @property
    def calibration_tokens(self) -> int:
        return self.quant.calibration_tokens if self.quant else 0

    @property
    def fixes_codes(self) -> bool:
        return self.learn in ("scales", "units", "gains")

    @property
    def packs_base(self) -> bool:
        return bool(self.lora and self.lora.quantize_base)

    @property
    def calibrated_dtype(self) -> torch.dtype:
        """The dtype in which calibration hands over its weights."""
        return self.source.dtype if self.fixes_codes else self.dtype

    @property
    def saves_adapter(self) -> bool:
        """Whether there is an adapter that is of use on its own. Calibration would change its base."""
        return bool(self.lora) and not self.calibration_tokens

    def skeleton(self) -> LanguageModel:
        """Return the model on the meta device. Whatever the setup refuses, it refuses here."""
        return LanguageModel(self._apply(self.source.skeleton().to(self.dtype)), self.source, self.context)

    def on_host(self, weights: Weights) -> Any:
        """Return a model that can only be saved, once it has adopted calibration's tensors."""
        assert self.quant is not None
        model = self.source.float_model(weights, self.source.dtype)
        prepare_model(model, self.quant, self.context.kernels, params_on=torch.device("meta"))
        return model

    def float_model(self, weights: Weights) -> LanguageModel:
        """Return the float model, to be run where the memory plan puts it."""
        source, context = self.source, self.context
        if context.memory.streams_blocks:
            return streaming_float_model(source, weights, context)
        sharding = None if context.memory.whole_on_each_rank else self.sharding
        return ModelSetup(source, context, frozen_dtype(source, context), sharding, frozen=True).build(
            weights
        )

    def packed_model(self, saved: ModelSource, weights: Weights) -> LanguageModel:
        """Return a model that the run has saved, likewise. On a CPU its packed layers are in the spill."""
        if not (self.quant or self.sharding):
            return replace(self, source=saved).float_model(weights)
        streams = self.context.memory.streams_blocks and self.context.device != HOST
        model = inference_model(saved, weights, self.context, shardable=streams or self.sharding is not None)
        if self.sharding:
            self.sharding.scatter(model.module, model.structure, {})
        elif streams:
            stream_blocks(model.module, model.structure.blocks, self.context.device, widen=False)
        return model

    def save(self, model: Any, folder: Path) -> Saved:
        with self.context.stage("saving"):
            return save_model(
                model,
                self.source,
                self.quant.assignment if self.quant else None,
                self.source.tokenizer,
                folder,
            )

    def build(self, weights: Weights, options: BlockOptions | None = None) -> LanguageModel:
        """Return the model on the device, or sharded."""
        source, context, sharding = self.source, self.context, self.sharding
        changes = not self.frozen and (self.quant is not None or self.lora is None)
        # In the stored dtype the weights stay mapped from their files, so a rank reads only its own rows.
        dtype, stays_on_host = (source.dtype, False) if sharding else (self.dtype, context.device == HOST)
        if self.fixes_codes:
            model = self._apply(source.float_model(weights, source.dtype))
            for parameter in () if sharding else model.parameters():
                parameter.data = parameter.data.to(dtype, copy=True)
        elif not (sharding or source.adapter) and (self.packs_base or not stays_on_host):
            model = self._apply(weights.assemble(dtype, widen_blocks=False).requires_grad_(True))
            self._move_blocks(model)
        else:
            model = self._apply(source.float_model(weights, dtype, writable=changes and stays_on_host))
        use_kernels(model, context, compiled=bool(options and options.compiler))
        if options:
            options.apply(model, source.structure)
        if sharding:
            dtypes = {name: parameter.dtype for name, parameter in self.skeleton().module.named_parameters()}
            sharding.scatter(model, source.structure, dtypes)
        else:
            model.to(context.device)
        return LanguageModel(model, source, context)

    def _move_blocks(self, model: Any) -> None:
        """Widen and move one block at a time, so that the host never holds the whole float model.

        What stays on the host is copied, since a single mapped tensor would keep its whole file mapped.
        """
        device, skeleton = self.context.device, self.skeleton().module
        wide = {name for name, x in skeleton.state_dict().items() if x.dtype == torch.float32}
        widened = {id(x) for name, x in model.state_dict(keep_vars=True).items() if name in wide}
        for part in (*self.source.structure.blocks_of(model), model):
            for x in (*part.parameters(), *part.buffers()):
                dtype = torch.float32 if id(x) in widened else x.dtype
                x.data = x.data.to(dtype, copy=part is model and device == HOST)
            part.to(device)

    def _apply(self, model: Any) -> Any:
        if not self.dropout:
            _remove_dropout(model)
        if self.lora:
            add_adapters(model, self.source, self.lora, self.context)
        if self.quant:
            prepare_model(model, self.quant, self.context.kernels)
        if self.fixes_codes:
            fix_codes(model, self.learn)
        learn_scales(model, self.learn)
        if not self.lora:
            _freeze_others(model, self.source.structure, self.targets)
        if self.sharding:
            self.sharding.check(model)
        return model.requires_grad_(False).eval() if self.frozen else model


def _freeze_others(model: nn.Module, structure: ModelStructure, targets: Sequence[str]) -> None:
    """Freeze all but the `targets`. What a wrapper holds beside its towers is frozen with them."""
    holders = {tower.rpartition(".")[0] for tower in structure.towers}
    trained = {
        parameter
        for key, parameter in model.named_parameters(remove_duplicate=False)
        if structure.selects(key, targets or ["*"]) and (targets or key.rpartition(".")[0] not in holders)
    }
    for parameter in set(model.parameters()) - trained:
        parameter.requires_grad_(False)


def _remove_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)
