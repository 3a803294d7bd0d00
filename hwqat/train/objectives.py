"""What training minimises. Each objective gives sums, and the trainer divides by the whole step's weight."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from peft.tuners import lora
from torch import Tensor, nn

from hwqat.data.batches import Batch
from hwqat.losses.token_losses import token_log_probs, token_loss
from hwqat.losses.top_k import TopK
from hwqat.models.prediction import LanguageModel, Prediction
from hwqat.sources.source import ModelSource
from hwqat.train.stored_teacher import StoredTeacher


class Objective(ABC):
    """What training minimises. Its `str` is what the plan says of it."""

    teacher: ModelSource | None = None
    """A float model that it consults. The run builds it, and passes it back as `frozen`."""
    needs_reference = False
    """Whether `frozen` is instead the trained model as it started, quantized like it."""
    pairs = False
    """Whether it learns from preference pairs."""

    def weight(self, batch: Batch) -> int:
        """Return how many terms the sums have."""
        return len(batch.targets)

    @abstractmethod
    def __call__(self, model: LanguageModel, frozen: LanguageModel | None, batch: Batch) -> dict[str, Tensor]:
        """Return `loss`, and any other metrics, as sums."""


class Labels(Objective):
    def __str__(self) -> str:
        return "labels"

    def __call__(self, model: LanguageModel, frozen: LanguageModel | None, batch: Batch) -> dict[str, Tensor]:
        return {"loss": token_loss(model.predict(batch), batch.targets)[0]}


@dataclass
class Distill(Objective):
    """A mix of the label loss and the forward KL from a teacher."""

    teacher: ModelSource
    kl_share: float = 1.0

    def __str__(self) -> str:
        mix = f", {self.kl_share:.0%} KL and the rest labels" if self.kl_share < 1 else ""
        return f"distill from {self.teacher.name}{mix}"

    def __call__(self, model: LanguageModel, frozen: LanguageModel | None, batch: Batch) -> dict[str, Tensor]:
        assert frozen is not None
        with torch.no_grad():
            teacher = frozen.predict(batch)
        return _distilled(model, batch, teacher, self.kl_share)


@dataclass
class StoredDistill(Objective):
    """The mix of `Distill`, from what the teacher predicted before training began."""

    stored: StoredTeacher
    kl_share: float

    def __call__(self, model: LanguageModel, frozen: LanguageModel | None, batch: Batch) -> dict[str, Tensor]:
        return _distilled(model, batch, self.stored.recall(batch.rows, model.context.device), self.kl_share)


def _distilled(
    model: LanguageModel, batch: Batch, teacher: Prediction | TopK, kl_share: float
) -> dict[str, Tensor]:
    loss, label_loss, kl = token_loss(model.predict(batch), batch.targets, teacher, kl_share)
    return {"loss": loss, "label_loss": label_loss, "kl": kl}


@dataclass
class Preference(Objective):
    """DPO. Unless it `needs_reference`, the reference is the model itself with its adapters off."""

    beta: float
    label_smoothing: float = 0.0
    needs_reference: bool = False
    pairs = True

    def __str__(self) -> str:
        return f"DPO with beta {self.beta}"

    def weight(self, batch: Batch) -> int:
        return len(batch.input_ids) // 2

    def __call__(self, model: LanguageModel, frozen: LanguageModel | None, batch: Batch) -> dict[str, Tensor]:
        reference = frozen or model
        with torch.no_grad(), _without_adapters(reference.module):
            before = _sequence_log_probs(reference, batch)
        chosen, rejected = (self.beta * (_sequence_log_probs(model, batch) - before)).chunk(2)
        margin = chosen - rejected
        right, wrong = nn.functional.softplus(-margin), nn.functional.softplus(margin)
        return {
            "loss": torch.lerp(right, wrong, self.label_smoothing).sum(),
            "reward_chosen": chosen.sum(),
            "reward_rejected": rejected.sum(),
            "reward_margin": margin.sum(),
            "reward_accuracy": (margin > 0).float().sum(),
        }


def _sequence_log_probs(model: LanguageModel, batch: Batch) -> Tensor:
    log_probs = token_log_probs(model.predict(batch), batch.targets)
    grid = log_probs.new_zeros(batch.input_ids.numel()).index_copy(0, batch.supervised, log_probs)
    return grid.view_as(batch.input_ids).sum(1)


@contextmanager
def _without_adapters(model: nn.Module) -> Iterator[None]:
    # peft's own switch also changes requires_grad, which sharded parameters must keep.
    layers = [module for module in model.modules() if isinstance(module, lora.Linear)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
