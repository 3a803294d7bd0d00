"""The one training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hwqat.config.schema import TrainingConfig
from hwqat.data.batches import Batch, Order, batches
from hwqat.data.samples import Sample
from hwqat.errors import RunError
from hwqat.formats.report import Speed
from hwqat.quant.qat import set_quantization
from hwqat.train.objectives import Objective
from hwqat.train.observers import Metrics, Observer
from hwqat.train.optimizer import Updater
from hwqat.train.prediction import LanguageModel
from hwqat.train.savers import Savers
from hwqat.train.schedule import learning_rate


@dataclass(kw_only=True)
class Trainer:
    """Whatever changes from step to step is a function of the step's number, which counts from 0."""

    config: TrainingConfig
    steps: int
    first_quantized_step: int
    model: LanguageModel
    frozen: LanguageModel | None
    objective: Objective
    updater: Updater
    savers: Savers
    order: Order
    held_out: Sequence[Sample]

    def run(self, observe: Observer) -> Speed:
        every, tokens, seconds = self.config.train.eval_every, 0, 0.0
        self.model.plan.backend.reset_peak_memory()
        for step in range(self.steps):
            metrics = self.step(step)
            if every and ((step + 1) % every == 0 or step + 1 == self.steps):
                metrics |= self.validate()
            observe(metrics)
            tokens, seconds = tokens + metrics["tokens"], seconds + metrics["seconds"]
        return Speed(
            steps=self.steps,
            tokens=tokens,
            seconds=seconds,
            tokens_per_second=tokens / seconds,
            peak_memory_bytes=metrics["peak_memory_bytes"],
        )

    def step(self, step: int) -> Metrics:
        started, backend = time.perf_counter(), self.model.plan.backend
        self.model.module.train()
        for model in filter(None, (self.model, self.frozen)):
            set_quantization(model.module, step >= self.first_quantized_step)
        lr = learning_rate(self.config.optimizer, step, self.steps)
        window = self._batches(self.order.rows(step))
        self.updater.begin(lr)
        means = self._pass_over(window)
        grad_norm = self.updater.finish()
        backend.synchronize()
        if not (math.isfinite(means["loss"]) and math.isfinite(grad_norm)):
            raise RunError(
                f"Training diverged at step {step + 1}: the loss is {means['loss']:g} and the gradient norm "
                f"{grad_norm:g}, which is not finite.\n"
                "Lower optimizer.lr, or set train.clip_grad_norm or dtype=fp32."
            )
        tokens, seconds = sum(batch.tokens for batch in window), time.perf_counter() - started
        return {
            "step": step + 1,
            **means,
            "lr": lr,
            "grad_norm": grad_norm,
            "tokens": tokens,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "peak_memory_bytes": backend.memory_stats().peak_allocated,
        }

    @torch.no_grad()
    def validate(self) -> Metrics:
        self.model.module.eval()
        return {f"val_{name}": mean for name, mean in self._pass_over(self._batches(self.held_out)).items()}

    def _batches(self, samples: Sequence[Sample]) -> list[Batch]:
        return batches(samples, self.config.train.batch_size, self.model.plan.device, self.objective.pairs)

    def _pass_over(self, window: list[Batch]) -> dict[str, float]:
        """The objective's means. The weight is summed first, so gradients are one large batch's."""
        weight = sum(map(self.objective.weight, window))
        totals: dict[str, Tensor | float] = defaultdict(float)
        for batch in window:
            with self.savers.forward_pass():
                sums = self.objective(self.model, self.frozen, batch)
            if torch.is_grad_enabled():
                (sums["loss"] / weight).backward()
            for name, value in sums.items():
                totals[name] += value.detach()
        return {name: float(total) / weight for name, total in totals.items()}
