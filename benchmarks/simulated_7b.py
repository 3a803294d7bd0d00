"""One step of Llama-2-7B on 8 ranks, simulated: torch's fake process group, and tensors without data.

It shows that the model is built, sharded and stepped, and counts the bytes of one rank's live tensors. It
knows nothing of time, or of an allocator's and a driver's overhead.

python benchmarks/simulated_7b.py [KEY=VALUE ...]
"""

import sys
from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig

from hwqat.backend.discovery import select
from hwqat.config.loading import load_config
from hwqat.data.batches import Batch
from hwqat.data.samples import Sample
from hwqat.distributed import world
from hwqat.distributed.dtensors import local
from hwqat.kernels.device import DeviceContext
from hwqat.layers.fused import use_kernels
from hwqat.models.prediction import LogitTransform
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.plan_log import PlanLog
from hwqat.planning.step_memory import Estimate
from hwqat.sources.source import ModelSource
from hwqat.targets.quant_plan import plan_quantization
from hwqat.train.block_options import BlockOptions
from hwqat.train.fsdp import Sharding
from hwqat.train.objectives import Labels
from hwqat.train.optimizer import OptimizerPlan, Updater
from hwqat_recipes.qat import QatConfig

RANKS = 8
LLAMA_2_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "vocab_size": 32000}
SETTINGS = {
    "dtype": "bf16",
    "data.max_seq_len": 2048,
    "optimizer.lr": 2e-5,
    "quant.init": "rtn",
    "quant.kernels": "reference",  # a native kernel would read the data that is not there
}


class EveryNumberIsOne(TorchDispatchMode):
    """Fake tensors hold no values, but a step reads its gradient norm."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return 1.0 if func is torch.ops.aten._local_scalar_dense.default else func(*args, **kwargs or {})


def simulate(overrides: Sequence[str] = (), blocks: int = 32) -> dict[str, float]:
    with TemporaryDirectory() as folder, world.assuming(RANKS, RANKS):
        LlamaConfig(**LLAMA_2_7B, num_hidden_layers=blocks, dtype="float16").save_pretrained(folder)
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
        try:
            return _step(load_config(QatConfig, SETTINGS, overrides), ModelSource(folder))
        finally:
            torch.distributed.destroy_process_group()


def _step(config: QatConfig, source: ModelSource) -> dict[str, float]:
    log, length = PlanLog(), config.data.max_seq_len or 0
    context = DeviceContext.open(select("cpu"), log, config.dtype, native=False)
    quant = plan_quantization(source, config.quant, log)
    language_model = ModelSetup(source, context, torch.float32, quant=quant).skeleton()
    estimate, model = Estimate(config, language_model, None, length), language_model.module
    parts = estimate.parts(estimate.chosen)
    use_kernels(model, context)
    BlockOptions(config, model, context, log).apply(model, source.structure)
    Sharding(config.sharding, context).shard(model, source.structure)
    batch = Batch.of([Sample.of([1] * length)] * config.train.batch_size, context.device)
    with FakeTensorMode(allow_non_fake_inputs=True), EveryNumberIsOne():
        model.to_empty(device=context.device)
        model.train()
        language_model.transform = LogitTransform()
        updater = Updater(model.parameters(), OptimizerPlan(config, torch.float32, context, log))
        tracker = MemTracker()
        tracker.track_external(*map(local, model.parameters()))
        with tracker:
            for _ in range(2):  # the optimizer has its state from the second on
                tracker.reset_mod_stats()
                updater.begin(2e-5)
                Labels()(language_model, None, batch)["loss"].backward()
                updater.finish()
    return {
        "parameters": source.structure.parameters,
        "parameters held": sum(local(parameter).numel() for parameter in model.parameters()),
        "parameters stepped": sum(tensor.numel() for tensor in updater.optimizer.state),
        "peak bytes": tracker.get_tracker_snapshot("peak")[context.device]["Total"],
        "estimated bytes": sum(parts.values()) - parts["the process"],
    }


if __name__ == "__main__":
    print(f"Simulated, for one of {RANKS} ranks, in billions:")
    for name, value in simulate(sys.argv[1:]).items():
        print(f"{value / 1e9:>8.2f}  {name}")
