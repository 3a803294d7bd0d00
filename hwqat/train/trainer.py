"""The one training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hwqat.config.schema import TrainingConfig
from hwqat.data.batches import Batch, Order, deal
from hwqat.data.samples import Sample
from hwqat.distributed import collectives, world
from hwqat.errors import RunError, Stopped
from hwqat.layers.code_cache import keeping_codes
from hwqat.layers.weight_quantizer import set_quantization
from hwqat.models.prediction import LanguageModel
from hwqat.train.block_options import BlockOptions
from hwqat.train.checkpoints import Checkpoints, Progress
from hwqat.train.fsdp import reshard
from hwqat.train.objectives import Objective
from hwqat.train.observers import Metrics, Observer
from hwqat.train.optimizer import Updater
from hwqat.train.schedule import learning_rate
from hwqat.train.snapshot import write_snapshot


def keeps_codes(config: TrainingConfig) -> bool:
    """Return whether codes are kept for a step. On several ranks each would hold the whole model's."""
    return world.size() == 1 and config.trained_quant.keep_codes


@dataclass(kw_only=True)
class Trainer:
    """The training loop. All that changes is a function of the step's number, which counts from 0."""

    config: TrainingConfig
    steps: int
    model: LanguageModel
    frozen: LanguageModel | None
    objective: Objective
    updater: Updater
    block_options: BlockOptions
    order: Order
    held_out: Sequence[Sample]
    rewrites_frozen: bool
    """Whether frozen weights may differ from the input model's, so that checkpoints must hold them."""

    def run(
        self, done: Progress, observe: Observer, checkpoints: Checkpoints, signals: list[int]
    ) -> tuple[Progress, int | None]:
        """Take the steps that are left, and return how far that is, with the peak of memory."""
        every, peak = self.config.train.eval_every, None
        self.model.context.backend.reset_peak_memory()
        for step in range(done.step, self.steps):
            metrics = self.step(step)
            if every and ((step + 1) % every == 0 or step + 1 == self.steps):
                metrics |= self.validate()
            observe(metrics)
            peak = metrics["peak_memory_bytes"]
            tokens, seconds = done.tokens + metrics["tokens"], done.seconds + metrics["seconds"]
            done = Progress(step=step + 1, tokens=tokens, seconds=seconds)
            if collectives.largest([checkpoints.is_due(done.step)])[0]:
                checkpoints.save(done, self.write)
            self.stop_if_asked(done, checkpoints, signals)
        return done, peak

    def stop_if_asked(self, done: Progress, checkpoints: Checkpoints, signals: list[int]) -> None:
        """Save and stop if any rank has received one of the `signals`."""
        if stop := collectives.largest([max(signals, default=0)])[0]:
            folder = checkpoints.save(done, self.write)
            message = f"Stopped after step {done.step}, and saved {folder}. Continue with --resume."
            raise Stopped(int(stop), message)

    def step(self, step: int) -> Metrics:
        started, backend = time.perf_counter(), self.model.context.backend
        self.model.module.train()
        for model in filter(None, (self.model, self.frozen)):
            set_quantization(model.module, step >= self.config.trained_quant.start_step)
        lr = learning_rate(self.config.optimizer, step, self.steps)
        rows = self.order.rows(step)
        self.updater.begin(lr)
        means = self._pass_over(rows)
        grad_norm = self.updater.finish()
        backend.synchronize()
        if not (math.isfinite(means["loss"]) and math.isfinite(grad_norm)):
            raise RunError(
                f"Training diverged at step {step + 1}: the loss is {means['loss']:g} and the gradient norm "
                f"{grad_norm:g}, which is not finite.\n"
                "Lower optimizer.lr, or set train.clip_grad_norm or dtype=fp32."
            )
        (peak,) = collectives.largest([backend.memory_stats().peak_allocated or 0])
        tokens, seconds = sum(map(len, rows)), time.perf_counter() - started
        return {
            "step": step + 1,
            **means,
            "lr": lr,
            "grad_norm": grad_norm,
            "tokens": tokens,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "peak_memory_bytes": int(peak) or None,
        }

    @torch.no_grad()
    def validate(self) -> Metrics:
        self.model.module.eval()
        means = self._pass_over(self.held_out)
        reshard(self.model.module)
        return {f"val_{name}": mean for name, mean in means.items()}

    def _pass_over(self, rows: Sequence[Sample]) -> dict[str, float]:
        """Return the objective's means over all ranks. Weights are summed first, as for a single batch."""
        dealt = deal(rows, self.config.train.batch_size, world.rank(), world.size())
        # A rank that has run out of rows must still join each pass. It takes any row, and counts it as zero.
        device, pairs = self.model.context.device, self.objective.pairs
        window = [(Batch.of(some or rows[:1], device, pairs), int(bool(some))) for some in dealt]
        own = sum(self.objective.weight(batch) * counts for batch, counts in window)
        (weight,) = collectives.totals([own])
        totals: dict[str, Tensor | float] = defaultdict(float)
        models = [model.module for model in (self.model, self.frozen) if model and keeps_codes(self.config)]
        with keeping_codes(models) as kept:
            for number, (batch, counts) in enumerate(window, 1):
                kept.last_pass = number == len(window)
                with self.block_options.forward_pass():
                    sums = self.objective(self.model, self.frozen, batch)
                if torch.is_grad_enabled():
                    (sums["loss"] * counts / weight).backward()
                for name, value in sums.items():
                    totals[name] += value.detach() * counts
        summed = collectives.totals([float(total) for total in totals.values()])
        return {name: total / weight for name, total in zip(totals, summed, strict=True)}

    def write(self, folder: Path) -> None:
        """Write a checkpoint's tensors."""
        model = self.model
        write_snapshot(folder, model.module, self.updater, model.context.backend, self.rewrites_frozen)
