"""How a run makes a model of a source's weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hwqat.config.schema import Lora
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.layers.fixed_codes import fix_codes
from hwqat.layers.fused import use_kernels
from hwqat.layers.qat_linear import QatLinear
from hwqat.layers.relative_scales import RelativeScalesLinear
from hwqat.models.prediction import LanguageModel
from hwqat.models.prepare import QuantPlan, prepare_model
from hwqat.models.structure import ModelStructure
from hwqat.models.weights import Weights
from hwqat.sources.source import ModelSource
from hwqat.train.adapters import add_adapters
from hwqat.train.block_options import BlockOptions
from hwqat.train.fsdp import Sharding


@dataclass(frozen=True)
class Placement:
    """Where the stages before and after training keep their tensors."""

    visits: bool = False
    """Whether a model that is only run has just one block on the device at a time."""
    whole_on_each_rank: bool = False
    """Whether the float model is not sharded while it is only run."""
    spills_activations: bool = False
    holds_blocks: bool = False
    """Whether they are all on the device as the tokens are weighed, which spares each a forward pass."""
    cache_bytes: float = float("inf")
    """The most for keys and values, as the model writes `self` text."""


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
    relative_scales: bool = True
    """False only to go on with a run whose checkpoints hold the scales themselves, and none for tables
    or experts."""
    placement: Placement = Placement()
    fixes_codes: bool = False
    targets: Sequence[str] = ()
    """`train.targets`"""

    @property
    def calibration_tokens(self) -> int:
        return self.quant.calibration_tokens if self.quant else 0

    def rehearse(self) -> LanguageModel:
        """The model on the meta device. Whatever the setup refuses, it refuses here."""
        return LanguageModel(self._apply(self.source.skeleton().to(self.dtype)), self.source, self.context)

    def on_host(self, weights: Weights) -> Any:
        """To save, but not to run. Its weights stay mapped, and it has no fits until it adopts them."""
        model = self.source.float_model(weights, self.dtype)
        if self.quant:
            prepare_model(model, self.quant, self.context.kernels, fits_all=True, fits_on="meta")
        return model

    def build(self, weights: Weights, options: BlockOptions | None = None) -> LanguageModel:
        """On the device, or sharded."""
        source, context, sharding = self.source, self.context, self.sharding
        changes = not self.frozen and (self.quant is not None or self.lora is None)
        # In the stored dtype the weights stay mapped from their files, so a rank reads only its own rows.
        dtype, stays_on_host = (source.dtype, False) if sharding else (self.dtype, context.device == HOST)
        if self.fixes_codes:
            model = self._apply(source.float_model(weights, source.dtype))
            for parameter in () if sharding else model.parameters():
                parameter.data = parameter.data.to(dtype, copy=True)
        else:
            model = self._apply(source.float_model(weights, dtype, writable=changes and stays_on_host))
        use_kernels(model, context, compiled=bool(options and options.compiler))
        if options:
            options.apply(model, source.structure)
        if sharding:
            dtypes = {name: parameter.dtype for name, parameter in self.rehearse().module.named_parameters()}
            sharding.scatter(model, source.structure, dtypes)
        else:
            model.to(context.device)
        return LanguageModel(model, source, context)

    def _apply(self, model: Any) -> Any:
        if not self.dropout:
            _remove_dropout(model)
        if self.lora:
            add_adapters(model, self.source, self.lora, self.context)
        if self.quant:
            is_learnt = self.relative_scales and not (self.lora or self.frozen)
            kind = RelativeScalesLinear if is_learnt or self.fixes_codes else QatLinear
            prepare_model(model, self.quant, self.context.kernels, kind, fits_all=self.relative_scales)
        if self.fixes_codes:
            fix_codes(model)
        if not self.lora:
            _freeze_others(model, self.source.structure, self.targets)
        return model.requires_grad_(False).eval() if self.frozen else model


def _freeze_others(model: nn.Module, structure: ModelStructure, targets: Sequence[str]) -> None:
    """What a wrapper holds beside its towers, such as the vector that ends a row of patches, is theirs."""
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
