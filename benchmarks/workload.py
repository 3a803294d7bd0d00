"""The reference workload, and a training step on it by hwqat and by its peers."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hwqat.backend.discovery import select
from hwqat.terminal import hush_imports


@dataclass(frozen=True)
class Workload:
    text: str
    model: str
    rows: int
    length: int
    device: str
    rounds: int

    @staticmethod
    def parser(description: str | None) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("text", help="a .txt file to train on, such as WikiText-2")
        parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
        parser.add_argument("--rows", type=int, default=2)
        parser.add_argument("--length", type=int, default=256)
        parser.add_argument("--device", default="auto")
        parser.add_argument("--rounds", type=int, default=7)
        return parser

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> "Workload":
        return cls(*(getattr(arguments, name) for name in cls.__dataclass_fields__))

    def flop(self, all_weights: bool) -> int:
        """Of a step's matmuls in the linear layers and the head: three each, or two if they are frozen."""
        hush_imports()
        import torch

        from hwqat.sources.source import ModelSource

        layers = ModelSource(self.model).skeleton().modules()
        weights = sum(layer.weight.numel() for layer in layers if isinstance(layer, torch.nn.Linear))
        return (3 if all_weights else 2) * 2 * weights * self.rows * self.length

    def hwqat(self, recipe: str, *overrides: str) -> Callable[[int], object]:
        """The trainer's own step, with its data loading, gradient norm and metrics."""
        plan = self._job(recipe, overrides)[1].plan
        from hwqat.output.stage_cache import NO_CACHE
        from hwqat.pipeline.quantizing import calibrate, measure_sensitivity
        from hwqat.pipeline.run import Lazy, Run
        from hwqat.targets.saving import read_weights

        run = Run(plan, plan.setup, cast(Any, None), NO_CACHE, Lazy(read_weights, plan.setup.source))
        parts = calibrate(run, plan.data, Lazy(measure_sensitivity, run, plan.data))
        step: Callable[[int], object] = plan.training.trainer(
            plan.setup, run.weights(), plan.data, parts
        ).step
        return step

    def estimated_bytes(self, recipe: str, *overrides: str) -> float:
        """Of a step's tensors at their peak, as the plan counts them from the model's shapes."""
        hush_imports()
        config, job = self._job(recipe, overrides)
        from hwqat.planning.step_memory import Estimate

        estimate = Estimate(config, job.plan.setup.skeleton(), None, self.length)
        return estimate.total(estimate.chosen)

    def _job(self, recipe: str, overrides: Sequence[str]) -> tuple[Any, Any]:
        """Return the recipe's config and its job."""
        backend = select(self.device)
        from hwqat.config.loading import load_config
        from hwqat.kernels.device import DeviceContext
        from hwqat.plan_log import PlanLog
        from hwqat.recipe import RunContext, find_recipe

        chosen = find_recipe(recipe)
        settings = {
            "model": self.model,
            "data": {"train": self.text, "max_seq_len": self.length, "shuffle": False},
            "train": {"batch_size": self.rows, "steps": self.rounds + 1},
            "optimizer": {"lr": 2e-5, "schedule": "constant"},
        }
        config = load_config(chosen.config, settings, overrides)
        backend.activate()
        log = PlanLog()
        context = DeviceContext.for_config(backend, log, config)
        return config, chosen.prepare(config, RunContext(recipe, context, log))

    def peer(self, dtype: str, qat: bool, keep_memory: bool = False) -> Callable[[int], object]:
        """transformers with fused AdamW, and with `qat` torchao's w4a8. bf16 keeps fp32 weights."""
        backend = select(self.device)
        hush_imports()
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        if keep_memory:
            backend.activate()
        weights = torch.bfloat16 if dtype == "bf16 weights" else torch.float32
        model = AutoModelForCausalLM.from_pretrained(self.model, dtype=weights, use_kernels=False)
        model.to(backend.device).train()
        if qat:
            prepare_torchao(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
        size = self.rows * self.length
        text = Path(self.text).read_text(encoding="utf-8")[: 10 * size * (self.rounds + 1)]
        ids = AutoTokenizer.from_pretrained(self.model)(text, return_tensors="pt", verbose=False).input_ids[0]

        def step(number: int) -> None:
            batch = ids[number * size : (number + 1) * size].view(self.rows, -1).to(backend.device)
            with torch.autocast(backend.device.type, torch.bfloat16, enabled=dtype == "bf16"):
                loss = model(batch, labels=batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step


def prepare_torchao(model: Any, step: str = "prepare") -> None:
    """torchao's w4a8 QAT with groups of 32, on every linear layer but the head."""
    import torch
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
    from torchao.quantization.qat import QATConfig

    base = Int8DynamicActivationIntxWeightConfig(
        weight_dtype=vars(torch)["int4"], weight_granularity=PerGroup(32)
    )
    quantize_(model.base_model, QATConfig(base, step=step))
