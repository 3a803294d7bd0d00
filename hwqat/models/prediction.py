"""Running any causal LM up to its head, so that logits can be taken a few tokens at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hwqat.backend.hook_results import Matmul, ModelKernels
from hwqat.data.batches import Batch
from hwqat.errors import UserError
from hwqat.kernels.device import DeviceContext
from hwqat.layers.packed import PackedHead
from hwqat.layers.packed_attention import GROUP_TOKENS, SampleMask, shorter_rows, takes_sample_mask
from hwqat.layers.qat_weights import weight_rounding
from hwqat.layers.replacing import standing_in
from hwqat.layers.tied import tied_lookup
from hwqat.memory.spill import Spill
from hwqat.models.spec import ModelSpec

LOGITS_AT_ONCE = 1 << 23
MIN_TOKENS_AT_ONCE = 256  # below this, reading the head's weight costs more than multiplying by it
TOKEN_TYPES = {"molmo2": "mm_token_type_ids"}  # the families that will not train without, even on text


@dataclass(frozen=True)
class LogitTransform:
    """What a model makes of its head's output z: `scale * z`, or `cap * tanh(scale * z / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    @staticmethod
    def probe(size: int) -> Tensor:
        probe = torch.linspace(-64, 64, size)
        probe[0], probe[1] = 2.0**-20, 2.0**40
        return probe

    @classmethod
    def fit(cls, shaped: Tensor) -> "LogitTransform":
        """Infer the transform from what a model made of `probe`, without knowing the family's names."""
        probe = cls.probe(len(shaped))
        scale, top = float(shaped[0] / probe[0]), float(shaped[1])
        transform = cls(scale, None if math.isclose(top, scale * 2.0**40, rel_tol=1e-3) else top)
        if not torch.allclose(transform(probe), shaped, rtol=1e-4, atol=1e-4):
            raise UserError("This model changes its logits in a way that is neither a scale nor a soft cap.")
        return transform

    def __call__(self, z: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(z * (self.scale / self.cap)) * self.cap
        return z if self.scale == 1 else z * self.scale


@dataclass(frozen=True)
class Prediction:
    """`hidden` (targets, width) at a batch's supervised positions, and the head that makes logits of it."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform
    matmul: Matmul
    kernels: ModelKernels | None = None
    gradient_matmul: Matmul | None = None
    """For the gradient of `weight`. If this is None, that is by `matmul` too."""

    def with_own_head(self, spill: Spill) -> "Prediction":
        """Return the prediction with a copy of the head on the host, which outlives the model's own."""
        bias = None if self.bias is None else spill.copy(self.bias)
        return replace(self, weight=spill.copy(self.weight), bias=bias)

    def with_head_on(self, device: torch.device) -> "Prediction":
        bias = None if self.bias is None else self.bias.to(device)
        return replace(self, weight=self.weight.to(device), bias=bias)

    def chunks(self, times: int = 1) -> Iterator[slice]:
        size = times * max(MIN_TOKENS_AT_ONCE, LOGITS_AT_ONCE // len(self.weight))
        return (slice(start, start + size) for start in range(0, len(self.hidden), size))

    @torch.no_grad()
    def logits(self, chunk: slice, widen: bool = True) -> Tensor:
        """Return (tokens, vocabulary) fp32 logits. Without `widen`, bare products keep their dtype."""
        z = self.matmul(self.hidden[chunk], self.weight.T)
        if not widen and self.bias is None and self.transform == LogitTransform():
            return z
        return self.transform(z.float() if self.bias is None else z.float().add_(self.bias))


class LanguageModel:
    """A transformers model, its `module`, on a run's device."""

    def __init__(self, module: Any, spec: ModelSpec, context: DeviceContext) -> None:
        self.module = module
        self.structure = spec.structure
        self.context = context
        self.transform: LogitTransform | None = None
        if not issubclass(self.structure.embeddings.get(self.structure.head, object), torch.nn.Linear):
            raise UserError("This model's head is not a linear layer, so hwqat cannot take its loss.")

    def predict(self, batch: Batch) -> Prediction:
        """Run the model's own forward pass, with a stand-in for the head that notes what it is given."""
        context, names = self.context, (self.structure.embedding, self.structure.head)
        embedding, head = map(self.module.get_submodule, names)
        inputs: list[Tensor] = []
        aliases: list[Tensor] = []

        def note_input(hidden: Tensor) -> Tensor:
            inputs.append(hidden)
            if self.transform is not None:  # what becomes of it is known, so nothing is uploaded
                return torch.zeros(1, 1, head.out_features, device=hidden.device)
            return LogitTransform.probe(head.out_features).to(hidden.device).view(1, 1, -1)

        stand_ins: dict[str, Callable[[Tensor], Tensor]] = {self.structure.head: note_input}
        if look_up := tied_lookup(embedding, head, aliases):
            stand_ins[self.structure.embedding] = look_up
        given, supervised = self._inputs(batch)
        with context.autocast(), standing_in(self.module, stand_ins):
            shaped = self.module(**given, use_cache=False).logits
        if len(inputs) != 1:
            cause = "This model does not call its head once in a pass"
            raise UserError(f"{cause}, so hwqat cannot take its loss.")
        if self.transform is None:
            self.transform = LogitTransform.fit(shaped.detach().flatten().float().cpu())
        kernels = None
        if isinstance(head, PackedHead):
            weight, kernels = head.quantized.dequantize(context.dtype), head.kernels
        elif rounding := weight_rounding(head):
            weight = rounding.rounded("weight", head.weight, context.dtype)
            kernels = rounding.by_weight["weight"] if rounding.enabled else None
        else:
            weight = aliases[0] if aliases else head.weight
        hidden = inputs[0].flatten(0, -2).index_select(0, supervised)
        hidden, weight = hidden.to(context.dtype), weight.to(context.dtype)
        if kernels and kernels.activations and len(hidden):
            hidden = kernels.round_straight_through(hidden)
        how = context.matmul, context.model_kernels, context.kernels.gradient_matmul
        return Prediction(hidden, weight, head.bias, self.transform, *how)

    def _text(self, ids: Tensor) -> dict[str, Tensor]:
        types = TOKEN_TYPES.get(self.module.config.model_type)
        return {"input_ids": ids} | ({types: torch.zeros_like(ids)} if types else {})

    def _inputs(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Return the model's arguments, and the flat indexes of the supervised positions in them."""
        if batch.position_ids is None:
            return self._text(batch.input_ids) | dict(batch.images), batch.supervised
        # Given neither a mask nor a cache, transformers makes one from the positions.
        given = self._text(batch.input_ids) | {"position_ids": batch.position_ids}
        width, device = batch.input_ids.shape[1], batch.input_ids.device
        if not batch.lengths or width <= GROUP_TOKENS:
            return given, batch.supervised
        if takes_sample_mask(self.module.config.get_text_config(), max(map(max, batch.lengths))):
            return given | {"attention_mask": SampleMask.of(batch.lengths, width, device)}, batch.supervised
        sources, places = (index.to(device) for index in shorter_rows(batch.lengths, width))
        return {name: x.flatten()[sources] for name, x in given.items()}, places[batch.supervised]
